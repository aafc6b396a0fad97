"""A user's environment and tools as a task: where they run, and how their episodes score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nibble.endpoint import require_extra
from nibble.errors import Refusal
from nibble.tasks import Dropped, Later, Prompt, Score
from nibble.tasks.environment import EpisodicTask, Feedback, Played, Reply, Request
from nibble.tasks.settings import TaskSettings
from nibble.tasks.user.calls import Calls
from nibble.tasks.user.courses import Courses
from nibble.tasks.user.failure import Failure
from nibble.tasks.user.fingerprint import fingerprint
from nibble.tasks.user.function import name_of
from nibble.tasks.user.host import EpisodeHost, Traits
from nibble.tasks.user.play import Cast
from nibble.tasks.user.process import UserProcess
from nibble.tasks.user.reward import Completion
from nibble.tasks.user.runner import Runner
from nibble.tasks.user.source import Given, UserCode, joint_digest
from nibble.tasks.user.task import Judged, Part
from nibble.tasks.user.tool_errors import ToolErrors
from nibble.tasks.user.worker import Duty

Judgement = tuple[Score, list[float]]


class EnvironmentTask(Judged, EpisodicTask):
    def __init__(
        self,
        sources: Sequence[UserCode],
        tools: Sequence[Given],
        factory: Any,
        prompts: Sequence[Prompt] | None,
        settings: TaskSettings | None = None,
    ) -> None:
        """`sources` are rewards, and at most one environment's class. `factory` is TRL's way to give one."""
        classes = [source for source in sources if source.is_environment]
        rewards = [source for source in sources if not source.is_environment]
        if factory is not None:
            classes.append(_open_factory(factory))
        if len(classes) > 1:
            raise Refusal(
                f"an episode has one environment, but {classes[0].name} and {classes[1].name} were given"
            )
        cast = [*classes, *(UserCode.open(tool, what="tool") for tool in tools)]
        self.name, self._weight = cast[0].name, classes[0].weight if classes else 0.0
        title = f"the environment {self.name}" if classes else "the set of tools"
        settings = settings or TaskSettings()
        runner = Runner(settings.task_threads)
        host, traits = _open_host(cast, bool(classes), factory is not None, settings, runner)
        if isinstance(traits, Failure):
            raise Refusal(f"{title} ({traits.place}) {traits.cause}")
        if traits.is_agent:
            require_extra(title := f"the agent {self.name}")
        self.is_agent = traits.is_agent
        self.has_tools, self._gives_reward = traits.has_tools, traits.gives_reward
        self.takes_turns = settings.task_threads == 1 and not traits.is_async
        self.is_apart = all(isinstance(source.code, UserProcess) for source in (*cast, *rewards))
        if not (rewards or self._gives_reward):
            raise Refusal(f"nothing gives a reward: add a reward function, or step or get_reward to {title}")
        if not classes and not (prompts and all(prompt.messages for prompt in prompts)):
            raise Refusal("tools need prompts: give --data FILE, with a prompt in each row")
        shown = isinstance(host, EpisodeHost) and bool(classes)
        super().__init__(rewards, prompts or [Prompt(self.name, ())], settings, runner, shown)
        self.source_digest, self._calls = (
            joint_digest([*cast, *rewards]),
            Calls(host, settings),
        )
        self._courses = Courses(
            self._calls, title, bool(prompts), has_state=bool(classes), is_agent=self.is_agent
        )
        self._tool_errors = ToolErrors(settings.max_tool_errors)

    @property
    def retries(self) -> int:
        return super().retries + self._calls.retries

    def ask(self, episode: int, request: Request) -> None:
        self._courses.ask(episode, request)

    def hear(self, seconds: float) -> tuple[int, Reply | Dropped] | None:
        heard = self._courses.hear(seconds, meanwhile=self.poll)
        if heard and isinstance(heard[1], Feedback):
            self._tool_errors.count(heard[1].tool_uses, self._courses.seed_of(heard[0]))
        return heard

    def start_judging(self, prompt: Prompt, played: Sequence[Played]) -> Later[list[Judgement]]:
        completions = [
            Completion(_said(p), p.tokens, p.opening.messages, p.messages, p.ending.instance) for p in played
        ]
        own = [sum(f.reward for f in p.feedback) + (p.ending.reward or 0.0) for p in played]
        parts: list[Part] = [(self.name, self._weight, own)] if self._gives_reward else []
        scoring = self._start_scoring(prompt, completions, parts)

        def wait() -> list[Judgement] | Dropped:
            self._tool_errors.require_working(self._memory)
            scores = scoring()
            return scores if isinstance(scores, Dropped) else list(map(self._judge, played, scores))

        return wait

    def close(self) -> None:
        self._courses.close()
        super().close()

    def _judge(self, episode: Played, score: Score) -> Judgement:
        metrics, solved, grounds = dict(score.metrics), score.solved, score.grounds
        if episode.opening.tools:
            uses = [use for feedback in episode.feedback for use in feedback.tool_uses]
            metrics |= {"tool_calls": len(uses), "tool_failures": sum(use.failed for use in uses)}
        if self.solved_reward is None and any(feedback.reward for feedback in episode.feedback[:-1]):
            grounds = "guessed"  # A sum over turns, which could have been larger.
        for feedback in episode.feedback:  # A later turn's info replaces an earlier one's.
            metrics |= feedback.metrics
            if feedback.solved is not None:
                solved, grounds, self._memory["says_solved"] = feedback.solved, "said", True
        if self._memory.get("says_solved") and all(f.solved is None for f in episode.feedback):
            solved = False
        earlier = [self._weight * feedback.reward for feedback in episode.feedback[:-1]]
        metrics["solved_rate"] = float(solved)
        score = replace(score, solved=solved, metrics=metrics, grounds=grounds)
        return score, [*earlier, score.reward - sum(earlier)]


def _open_factory(factory: Any) -> UserCode:
    if not isinstance(factory, Mapping):
        return UserCode.open(factory, what="environment")
    if not (factory and all(map(callable, factory.values()))):
        raise Refusal(
            f"environment_factory must make an environment, or map names to such; not {factory!r:.60}"
        )
    digest = fingerprint(tuple(factory.items()))
    return UserCode("+".join(map(name_of, factory.values())), dict(factory), digest)


def _open_host(
    cast: Sequence[UserCode], has_class: bool, is_factory: bool, settings: TaskSettings, runner: Runner
) -> tuple[EpisodeHost | UserProcess, Traits | Failure]:
    """Files all run in the first one's process, where they can share state as they would in one script."""
    processes = [source.code for source in cast if isinstance(source.code, UserProcess)]
    if 0 < len(processes) < len(cast):
        raise Refusal("give the environment and its tools all as FILE.py:NAME, or all as Python objects")
    code: list[Any] = [each.named for each in processes] or [source.code for source in cast]
    whole = Cast(code[0] if has_class else None, code[has_class:], is_factory)
    for process in processes[1:]:
        process.close()
    if processes:
        return processes[0], processes[0].take_on(Duty(settings.reward_seconds, settings.task_threads, whole))
    return (host := EpisodeHost(whole, runner, settings.reward_seconds)), host.check()


def _said(played: Played) -> str:
    return "\n".join(
        message["content"] or "" for message in played.messages if message["role"] == "assistant"
    )
