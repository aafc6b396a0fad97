"""An RL run's bookkeeping: its counters, evaluations, best weights, advice and logged metrics."""

from collections.abc import Sequence
from typing import Any

from nibble.system import files
from nibble.system.progress import activity, notice
from nibble.train.rl import lag, metrics
from nibble.train.rl.best import Best
from nibble.train.rl.diagnosis import Detector, Fall, diagnose, limits_that_cut_all
from nibble.train.rl.evaluation import evaluate
from nibble.train.rl.groups import Ahead, Collector
from nibble.train.rl.showing import shown_episodes
from nibble.train.rl.trajectory import Group
from nibble.train.run.folder import FORMAT_VERSION, Run

MOST_PROMPTS_LOGGED_APART = 32
STEPS_BETWEEN_SAMPLES = 10


class Journal:
    """Made once the run has been entered. What must outlast a kill is in the run's counters."""

    def __init__(self, run: Run, collector: Collector, best: Best) -> None:
        self._run, self._collector, self._best, self._counters = run, collector, best, run.counters
        self._settings, self._task, bound = collector.settings, collector.task, collector.settings.max_step_kl
        self._detector, self._fall = Detector(bound), Fall(bound, run.job.out / "best")
        self._held_out: dict[str, Any] | None = None
        self._retries = 0
        self._task.remember_in(self._counters.setdefault("task", {}))
        if run.step == 0:
            self._task.begin_step(0, self._settings.steps, 0.0)
            self._counters.update(groups=0, rollouts_by_prompt={}, before=evaluate(collector))

    @property
    def groups(self) -> int:
        """Sampled so far."""
        return self._counters["groups"]

    @property
    def sampled_ahead(self) -> Ahead | None:
        return lag.restore(self._counters.get("ahead"))

    def begin(self, step: int) -> None:
        self._tell_the_task(step - 1)
        self._held_out = None
        if self._collector.held_out and (step - 1) % self._settings.evaluate_every == 0:
            self._held_out = self._counters["before"] if step == 1 else evaluate(self._collector)
        self._collector.stopwatch.lap()  # Evaluation is not counted.
        self._retries = self._collector.retries

    def score(self, step: int, sampled: Sequence[Group]) -> dict[str, Any]:
        """Before the update, while the weights are those that earned it."""
        self._counters["groups"] += len(sampled)
        outcome = metrics.outcome_metrics(sampled) if metrics.scored(sampled) else {}
        if deciding := (self._held_out if self._collector.held_out else outcome):
            self._best.consider(step, deciding["reward_mean"], is_held_out=bool(self._held_out))
        if outcome:
            self._advise(step, self._fall.observe(outcome["reward_mean"]))
        return outcome

    def keep_ahead(self, stored: lag.Stored | None, mean_lag: float) -> dict[str, float]:
        self._counters["ahead"] = stored
        return {"lag": mean_lag}

    def describe(self, step: int, sampled: Sequence[Group]) -> dict[str, Any]:
        collector, scored = self._collector, metrics.scored(sampled)
        found = self._describe_groups(step, scored) if scored else {"groups": 0, "tokens": 0}
        found |= collector.stopwatch.lap() | {"rollouts": self.groups * self._settings.group_size}
        if self._run.job.data:
            found["epoch"] = self.groups / len(collector.prompts)
        if collector.can_fail:
            found |= metrics.failure_metrics(sampled) | {"retries": collector.retries - self._retries}
        if self._held_out:
            found["held_out_reward"] = self._held_out["reward_mean"]
        return found

    def _describe_groups(self, step: int, sampled: Sequence[Group]) -> dict[str, Any]:
        found, state, first = metrics.variety_metrics(sampled), diagnose(sampled), sampled[0]
        if self._collector.is_episodic:
            found |= metrics.episode_metrics(sampled)
        self._advise(step, self._detector.observe(state, limits_that_cut_all(sampled)))
        found |= {"state": state, "rewards": [score.reward for score in first.scores]}
        if len(self._task.prompts) <= MOST_PROMPTS_LOGGED_APART:
            found |= metrics.prompt_metrics(sampled, self._counters["rollouts_by_prompt"])
        self._run.samples.add(step, shown_episodes(first))
        if step == 1 or step % STEPS_BETWEEN_SAMPLES == 0:
            found["best_sample"] = first.trajectories[int(first.rewards.argmax())].text
        return found

    def close(self) -> dict[str, Any]:
        """Writes evaluation.json and the best adapter."""
        collector, steps = self._collector, self._run.step
        self._tell_the_task(steps)
        if (after := evaluate(collector)) and after["held_out"]:
            self._best.consider(steps + 1, after["reward_mean"], is_held_out=True)
        with activity("answering the first prompt"):
            [group] = collector.play([self._task.prompts[0]], 1, seed=0, greedy=True, may_stop=False)
        answers = (
            {"text": t.text, "reward": t.score.reward, "solved": t.score.solved} for t in group.trajectories
        )
        evaluation = {
            "format_version": FORMAT_VERSION,
            "before": self._counters["before"],
            "after": after,
            "greedy": next(answers, None),
            "best": self._best.write(),
        }
        if self._run.ranks.is_first:
            files.write_json(self._run.job.out / "evaluation.json", evaluation)
        return evaluation

    def _tell_the_task(self, finished: int) -> None:
        self._task.begin_step(finished, self._settings.steps, self.groups / len(self._collector.prompts))

    def _advise(self, step: int, message: str | None) -> None:
        """It names the run, since several may share a terminal."""
        if message and self._run.ranks.is_first:
            notice(f"Step {step} of {self._run.job.out}: {message}")
