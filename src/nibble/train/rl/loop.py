"""The RL loop: draw groups, score them, update. GRPO and DAPO are settings of it."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from nibble.checkpoint import locate
from nibble.data.template import Template
from nibble.model.load import load_model
from nibble.system import files
from nibble.system.progress import notice
from nibble.tasks import Task
from nibble.train.rl import lag
from nibble.train.rl.best import Best
from nibble.train.rl.diagnosis import Detector, all_cut_off, diagnose
from nibble.train.rl.evaluation import evaluate
from nibble.train.rl.groups import Group, Player, outcome_figures, variety_figures
from nibble.train.rl.sampling import open_sampler
from nibble.train.rl.update import Policy
from nibble.train.run.folder import FORMAT_VERSION, Run
from nibble.train.run.job import Job
from nibble.train.settings import RlSettings

MOST_PROMPTS_LOGGED_APART = 32
STEPS_BETWEEN_SAMPLES = 10


def train_rl(job: Job, task: Task, settings: RlSettings) -> dict[str, Any]:
    """Returns what it writes to evaluation.json."""
    template = Template.from_settings(locate(job.model), settings)
    model = load_model(job.model, job.adapter, settings.model, settings.lora, settings.seed)
    prompts = [(list(map(dict, prompt.messages)), dict(prompt.columns)) for prompt in task.prompts]
    inputs = {"the data": prompts, "the reward": task.source_digest}
    run = Run("rl", job, settings, model, inputs, template, any(prompt.mended for prompt in task.prompts))
    policy, detector, counters = Policy(model, run.optimizer, settings), Detector(), run.counters
    best = Best(run, policy)

    def take_step(step: int) -> dict[str, Any]:
        """Every figure is of the weights that the step began with, or under a lag, that drew its rollouts."""
        task.begin_step(step - 1, settings.steps, counters["groups"] / len(player.prompts))
        held_out = None
        if player.held_out and (step - 1) % settings.evaluate_every == 0:
            held_out = counters["before"] if step == 1 else evaluate(player)
        player.stopwatch.lap()  # Evaluation is not counted.
        drawn, kept = player.draw(counters["groups"], lag.restore(counters.get("ahead")))
        ahead = lag.draw_ahead(player, counters["groups"] + len(drawn)) if settings.max_lag else None
        counters["groups"] += len(drawn)
        figures, state = outcome_figures(drawn), diagnose(drawn)
        if held_out or not player.held_out:
            best.consider(step, (held_out or figures)["reward_mean"], is_held_out=bool(held_out))
        with player.stopwatch.timing("update"):
            figures |= policy.update(step, kept)
            sampler.publish(step)
        if ahead:
            counters["ahead"], figures["lag"] = ahead(), lag.mean_lag(kept, step - 1)
        figures |= variety_figures(drawn) | player.stopwatch.lap()
        if model.ranks.device.type == "cuda":
            figures["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        if message := detector.observe(state, all_cut_off(drawn)):
            notice(f"Step {step}: {message}")
        figures |= {"rollouts": counters["groups"] * settings.group_size, "state": state}
        figures["rewards"] = [score.reward for score in drawn[0].scores]
        if held_out:
            figures["held_out_reward"] = held_out["reward_mean"]
        if len(task.prompts) <= MOST_PROMPTS_LOGGED_APART:
            figures |= _by_prompt(drawn, counters["rollouts_by_prompt"])
        if step == 1 or step % STEPS_BETWEEN_SAMPLES == 0:
            figures["best_sample"] = drawn[0].texts[int(drawn[0].rewards.argmax())]
        return figures

    with run, open_sampler(job, model, run.optimizer, settings) as sampler:
        sampler.publish(run.step)
        player = Player(sampler, template, task, settings, model)
        task.remember_in(counters.setdefault("task", {}))
        if run.step == 0:
            task.begin_step(0, settings.steps, 0.0)
            counters.update(groups=0, rollouts_by_prompt={}, before=evaluate(player))
        run.train(take_step)
        task.begin_step(settings.steps, settings.steps, counters["groups"] / len(player.prompts))
        if (after := evaluate(player)) and after["held_out"]:
            best.consider(settings.steps + 1, after["reward_mean"], is_held_out=True)
        [greedy] = player.play(task.prompts[:1], 1, seed=0, greedy=True)
        evaluation = {
            "format_version": FORMAT_VERSION,
            "before": counters["before"],
            "after": after,
            "greedy": {"text": greedy.texts[0], "reward": greedy.scores[0].reward, "solved": greedy.solved},
            "best": best.write(),
        }
        if model.ranks.is_first:
            files.write_json(job.out / "evaluation.json", evaluation)
    return evaluation


def _by_prompt(drawn: Sequence[Group], rollouts: dict[str, int]) -> dict[str, Any]:
    rewards: dict[str, list[float]] = {}
    for group in drawn:
        rewards.setdefault(group.prompt.name, []).extend(group.rewards.tolist())
        rollouts[group.prompt.name] = rollouts.get(group.prompt.name, 0) + len(group.scores)
    return {
        "reward_by_prompt": {name: fmean(found) for name, found in rewards.items()},
        "rollouts_by_prompt": dict(rollouts),
    }
