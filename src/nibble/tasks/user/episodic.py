"""A user's environment and tools as a task: where they run, how long they may take, and how they score."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nibble.errors import Refusal
from nibble.tasks import Prompt, Score
from nibble.tasks.environment import Action, Ending, EpisodicTask, Played, Reply, Request, Start, Stop
from nibble.tasks.user.fingerprint import fingerprint
from nibble.tasks.user.function import LIMIT, Failure, name_of, overdue
from nibble.tasks.user.host import Host
from nibble.tasks.user.play import Cast
from nibble.tasks.user.process import UserProcess
from nibble.tasks.user.reward import Completion, quote
from nibble.tasks.user.source import Given, UserCode, joint_digest
from nibble.tasks.user.task import Judged, Part


@dataclass
class _Course:
    """How far an episode has come, for the message if it fails."""

    start: Start
    turn: int = 0
    action: str = ""
    is_over: bool = False


class EnvironmentTask(Judged, EpisodicTask):
    def __init__(
        self,
        sources: Sequence[UserCode],
        tools: Sequence[Given],
        factory: Any,
        prompts: Sequence[Prompt] | None,
        timeout_seconds: float = 60,
        solved_reward: float | None = None,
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
        self._title = f"the environment {self.name}" if classes else "the set of tools"
        self._host, checked = _open_host(cast, bool(classes), factory is not None)
        if isinstance(checked, Failure):
            raise Refusal(f"{self._title} ({checked.place}) {checked.cause}")
        self.has_tools, self._gives_reward = checked
        if not (rewards or self._gives_reward):
            raise Refusal(
                f"nothing gives a reward: add a reward function, or step or get_reward to {self._title}"
            )
        if not classes and not (prompts and all(prompt.messages for prompt in prompts)):
            raise Refusal("tools need prompts: give --data FILE, with a prompt in each row")
        shown = isinstance(self._host, Host) and bool(classes)
        super().__init__(rewards, prompts or [Prompt(self.name, ())], timeout_seconds, solved_reward, shown)
        self.source_digest, self._has_rows = joint_digest([*cast, *rewards]), bool(prompts)
        self._courses: dict[int, _Course] = {}
        self._asked: dict[int, float] = {}
        """When each open request was made, the oldest first."""

    def ask(self, episode: int, request: Request) -> None:
        if isinstance(request, Start):
            self._courses[episode] = _Course(request)
        course = self._courses[episode]
        if isinstance(request, Action):
            course.turn, course.action = course.turn + 1, request.text
        course.is_over = isinstance(request, Stop)
        self._asked[episode] = time.monotonic()
        self._host.send(episode, request)

    def hear(self, seconds: float) -> tuple[int, Reply] | None:
        if not self._asked:
            return None
        oldest, asked = next(iter(self._asked.items()))
        left = max(asked + self.timeout_seconds - time.monotonic(), 0)
        if (heard := self._host.receive(min(seconds, left, 1e6))) is None:
            if left <= seconds:
                raise self._explain(oldest, overdue(self.timeout_seconds, self._host.place_of(oldest)))
            return None
        episode, reply = oldest if heard[0] is None else heard[0], heard[1]
        if isinstance(reply, Failure):
            raise self._explain(episode, reply, is_certain=heard[0] is not None or len(self._asked) == 1)
        del self._asked[episode]
        if isinstance(reply, Ending):
            del self._courses[episode]
        return episode, reply

    def judge(self, prompt: Prompt, played: Sequence[Played]) -> list[tuple[Score, list[float]]]:
        completions = [
            Completion(_said(p), p.tokens, p.opening.messages, p.messages, p.ending.instance) for p in played
        ]
        own = [sum(f.reward for f in p.feedback) + (p.ending.reward or 0.0) for p in played]
        parts: list[Part] = [(self.name, self._weight, own)] if self._gives_reward else []
        judged = []
        for episode, score in zip(played, self._score(prompt, completions, parts), strict=True):
            figures, solved, grounds = (
                {**score.figures, **episode.ending.figures},
                score.solved,
                score.grounds,
            )
            if self.solved_reward is None and any(feedback.reward for feedback in episode.feedback[:-1]):
                grounds = "guessed"  # A sum over turns, which could have been larger.
            for feedback in episode.feedback:  # A later turn's info replaces an earlier one's.
                figures |= feedback.figures
                if feedback.solved is not None:
                    solved, grounds, self._memory["says_solved"] = feedback.solved, "said", True
            if self._memory.get("says_solved") and all(f.solved is None for f in episode.feedback):
                solved = False
            earlier = [self._weight * feedback.reward for feedback in episode.feedback[:-1]]
            figures["solved_rate"] = float(solved)
            score = replace(score, solved=solved, figures=figures, grounds=grounds)
            judged.append((score, [*earlier, score.reward - sum(earlier)]))
        return judged

    def close(self) -> None:
        super().close()
        self._host.close()

    def _explain(self, episode: int, failure: Failure, is_certain: bool = True) -> Refusal:
        course = self._courses[episode]
        row = f"the row {course.start.prompt.name} and " if self._has_rows else ""
        when = f"turn {course.turn}, on the action {quote(course.action)}"
        if course.is_over:
            when = f"the end, after turn {course.turn}"
        elif not course.turn:  # Code that hangs or dies does not say how far it came.
            method = {"making": "__init__", "episode": "reset"}.get(failure.kind, "__init__ or reset")
            when = f"turn 0, in {method}"
        among = "" if is_certain else f"in one of {len(self._asked)} episodes, of which the first was "
        self.close()
        return Refusal(
            f"{self._title} ({failure.place}) {failure.cause}, "
            f"{among}with {row}seed {course.start.seed}, at {when}{LIMIT * (failure.kind == 'overdue')}"
        )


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
    cast: Sequence[UserCode], has_class: bool, is_factory: bool
) -> tuple[Host | UserProcess, tuple[bool, bool] | Failure]:
    """Files all run in the first one's process, where they can share state as they would in one script."""
    processes = [source.code for source in cast if isinstance(source.code, UserProcess)]
    if 0 < len(processes) < len(cast):
        raise Refusal("give the environment and its tools all as FILE.py:NAME, or all as Python objects")
    code: list[Any] = [(each.file, each.name) for each in processes] or [source.code for source in cast]
    whole = Cast(code[0] if has_class else None, code[has_class:], is_factory)
    for process in processes[1:]:
        process.close()
    if processes:
        return processes[0], processes[0].host(whole)
    return (host := Host(whole)), host.check()


def _said(played: Played) -> str:
    return "\n".join(
        message["content"] or "" for message in played.messages if message["role"] == "assistant"
    )
