"""A task made of a user's prompts and a reward function with the signature of TRL's GRPOTrainer."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, mean
from typing import Any

from nibble.errors import Refusal
from nibble.system.progress import notice
from nibble.tasks import Prompt, Score, Task
from nibble.tasks.user.fingerprint import fingerprint
from nibble.tasks.user.function import Failure, RewardFunction, Rewards, is_finite_number
from nibble.tasks.user.process import RewardProcess

_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_WITHHELD_COLUMNS = ("prompt", "completion")
_ROUNDING = 1e-6  # Weights that add up to 1 seldom do so exactly.


@dataclass
class TrainerState:
    """What reward schedules read of transformers' TrainerState. The training loop keeps it current."""

    global_step: int = 0
    """Steps finished."""
    max_steps: int = 0
    epoch: float = 0.0


class UserTask(Task):
    """`reward` is `FILE.py:NAME`, run in a process of its own, or a function, run in this one."""

    def __init__(
        self,
        reward: str | Callable[..., Any],
        prompts: Sequence[Prompt],
        timeout_seconds: float = 60,
        solved_reward: float | None = 1.0,
    ) -> None:
        """With `solved_reward` None, 1 means solved for as long as nothing has scored higher."""
        if not prompts:
            raise Refusal("a reward function needs prompts, and none were given")
        if not timeout_seconds > 0:
            raise Refusal(f"a reward's time limit must be above 0 seconds, not {timeout_seconds}")
        self._prompts, self.timeout_seconds, self.solved_reward = prompts, timeout_seconds, solved_reward
        self.trainer_state = TrainerState()
        self._memory: dict[str, Any] = {}
        self._said_unscored = False
        self._said_not_finite: set[str] = set()
        self._reward: RewardFunction | RewardProcess
        if isinstance(reward, str):
            file, self.name = _split(reward)
            self._reward = RewardProcess(file, self.name)
            self.source_digest = hashlib.sha256(f"{self.name}:".encode() + file.read_bytes()).hexdigest()
        else:
            self.name = getattr(reward, "__name__", type(reward).__name__)
            self._reward = RewardFunction(reward)
            self.source_digest = fingerprint(reward)
        self._columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.columns))
        self._sources = self._match_parameters()

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self._prompts

    def begin_step(self, finished: int, steps: int, epoch: float) -> None:
        self.trainer_state = TrainerState(finished, steps, epoch)

    def remember_in(self, memory: dict[str, Any]) -> None:
        self._memory = memory

    def score(
        self, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]] = ()
    ) -> list[Score]:
        """`figures` holds what the reward gave to `log_metric`, so its names may differ between calls."""
        result = self._call(prompt, completions, tokens) if completions else Rewards([])
        if isinstance(result, Failure):
            raise self._explain(result, prompt, completions, tokens)
        given = [value for value in result.values if value is not None]
        if result.values and not given and not self._said_unscored:
            notice(f"Warning: the reward {self.name} gave only None on {prompt.name}, which teaches nothing.")
            self._said_unscored = True
        neutral = mean(given) if given else 0.0  # None means "cannot judge": it earns no advantage.
        if max(given, default=0) > 1 + _ROUNDING:
            self._memory["passed_one"] = True
        figures = self._figures(result.metrics)
        scores = []
        for value, text in zip(result.values, completions, strict=True):
            solved = value is not None and self._is_solved(value)
            rates = {"solved_rate": float(solved), "unscored_rate": float(value is None)}
            scores.append(Score(neutral if value is None else value, solved, text, rates | figures))
        return scores

    def is_over(self, prompt: Prompt, text: str) -> bool:
        return False

    def close(self) -> None:
        """Ends the reward's process. That also happens when the task is collected or Python exits."""
        self._reward.close()

    def _is_solved(self, value: float) -> bool:
        """A reward that passes 1 is a sum of parts or a count, and only its author knows its top."""
        if self.solved_reward is None:
            return value > 1 - _ROUNDING and not self._memory.get("passed_one")
        return value >= self.solved_reward

    def _figures(self, metrics: Mapping[str, Sequence[float]]) -> dict[str, float]:
        figures = {}
        for name, values in metrics.items():
            if all(map(is_finite_number, values)):
                figures[f"reward/{name.encode(errors='replace').decode()}"] = fmean(values)
            elif name not in self._said_not_finite:
                self._said_not_finite.add(name)
                notice(f"Warning: the reward {self.name} logged {name!a} as not finite, which is left out.")
        return figures

    def _match_parameters(self) -> dict[str, str]:
        """For each keyword that the function gets, the column or the supplied value that fills it."""
        parameters = self._reward.parameters
        offered = [*_SUPPLIED, *(name for name in self._columns if name not in _WITHHELD_COLUMNS)]
        sources = {name: name for name in offered} if parameters.takes_any else {}
        for name in parameters.named:
            alike = [name] if name in offered else [o for o in offered if o.strip().lower() == name.lower()]
            if len(alike) == 1:
                sources[name] = alike[0]
            elif name in parameters.required:
                raise Refusal(
                    f"the reward {self.name} ({self._reward.place}) needs {name!r}, "
                    f"but can be given only {', '.join(offered)}"
                )
        return sources

    def _call(
        self, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]]
    ) -> Rewards | Failure:
        count, asked = len(completions), prompt.columns.get("prompt")
        values: dict[str, Any] = {name: [prompt.columns.get(name)] * count for name in self._columns}
        if isinstance(asked, str):
            values |= {"prompts": [asked] * count, "completions": list(completions)}
        else:
            values["prompts"] = [[dict(message) for message in asked or prompt.messages] for _ in completions]
            values["completions"] = [[{"role": "assistant", "content": text}] for text in completions]
        values["completion_ids"] = [list(map(int, ids)) for ids in tokens or [()] * count]
        # The two loggers are filled in where the function runs.
        values |= {"trainer_state": self.trainer_state, "log_extra": None, "log_metric": None}
        arguments = {keyword: values[source] for keyword, source in self._sources.items()}
        return self._reward.call(arguments, count, self.timeout_seconds)

    def _explain(
        self, failure: Failure, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]]
    ) -> Refusal:
        sample = 0 if len(completions) == 1 else failure.sample
        for number in range(len(completions)) if sample is None else ():
            alone = self._call(prompt, completions[number : number + 1], tokens[number : number + 1])
            if isinstance(alone, Failure) and alone.kind == failure.kind:
                sample, failure = number, failure if failure.kind == "count" else alone
                break
        which = "the completion"
        if sample is None:
            which = f"{len(completions)} completions, of which none fails so alone; the first is"
        return Refusal(
            f"the reward {self.name} ({failure.place}) {failure.cause}, on the prompt "
            f"{_quote(prompt.messages[-1]['content'])} ({prompt.name}) and {which} "
            f"{_quote(completions[sample or 0])}"
        )


def _split(reward: str) -> tuple[Path, str]:
    path, _, name = reward.rpartition(":")
    if not path or not name.isidentifier():
        raise Refusal(f"a reward is given as FILE.py:NAME, not {reward!r}")
    file = Path(path).expanduser()
    if not file.is_file():
        raise Refusal(f"there is no reward file {file}")
    return file.resolve(), name


def _quote(text: str) -> str:
    return repr(text) if len(text) <= 600 else f"{text[:300]!r} ... {text[-300:]!r}"
