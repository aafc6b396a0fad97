"""The nouns of a task of many turns: what a user writes, and what passes between it and the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from nibble.data.prompts import Prompt
from nibble.tasks import Dropped, Fallible, Later, Problems, Score

Messages = Sequence[Mapping[str, Any]]
Limit = Literal["max_tokens", "max_turns", "max_length", "environment"]
"""What cut an episode off. `max_length` stands for the model's own limit too."""


def shares_cut_by(limits: Sequence[Limit | None]) -> dict[str, float]:
    """Given each episode's limit, the share that each one cut, if it cut any."""
    return {limit: limits.count(limit) / len(limits) for limit in get_args(Limit) if limit in limits}


class Env(Protocol):
    """Gymnasium's methods, over text. An observation is a user's message, or a list of messages."""

    def reset(
        self, *, seed: int, options: dict[str, Any] | None
    ) -> tuple[str | Messages, dict[str, Any]]: ...

    def step(self, action: str) -> tuple[str | Messages, float, bool, bool, dict[str, Any]]: ...


@dataclass(frozen=True)
class Start:
    prompt: Prompt
    seed: int
    random_state: int = 0
    """Seeds the episode's own state of the global random generators."""


@dataclass(frozen=True)
class Opening:
    messages: Messages
    tools: list[Any] | None = None
    """The schemas of those that the model may call."""
    keeps_history: bool = True


@dataclass(frozen=True)
class ModelCall:
    """An agent's HTTP request."""

    method: str
    path: str
    body: bytes


@dataclass(frozen=True)
class ModelAnswer:
    body: bytes
    media_type: str
    status: int = 200
    is_limit: bool = False
    """It says that the episode has run out of turns or of length."""


@dataclass(frozen=True)
class Action:
    text: str
    calls: Sequence[Mapping[str, Any]] = ()
    problem: str | None = None
    """Why a call in the text could not be read."""
    earlier_calls: int = 0
    answer: ModelAnswer | None = None
    """To an agent's call."""


@dataclass(frozen=True)
class ToolUse:
    name: str
    is_valid: bool = True
    """The model named a tool that exists, with arguments that fit it."""
    error: str | None = None
    """What the tool then raised, and where."""

    @property
    def failed(self) -> bool:
        return not self.is_valid or self.error is not None


@dataclass(frozen=True)
class Feedback:
    messages: Messages = ()
    reward: float = 0.0
    is_last: bool = False
    solved: bool | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    is_answer: bool = False
    """The episode ends because the model called no tool."""
    is_cut: bool = False
    """The environment ends it at a limit of its own, and not because it is finished."""
    tool_uses: Sequence[ToolUse] = ()


@dataclass(frozen=True)
class Stop:
    """The episode is over, by its own rules or because it was cut."""

    is_dropped: bool = False
    """Then the environment is only closed."""


@dataclass(frozen=True)
class Ending:
    reward: float | None = None
    """Of an environment that judges the whole episode."""
    instance: Any = None


@dataclass(frozen=True)
class Played:
    """A finished episode, as its rewards see it."""

    opening: Opening
    messages: Messages
    """All that followed the opening."""
    tokens: Sequence[int]
    """Those that the model sampled."""
    feedback: Sequence[Feedback]
    ending: Ending


Request = Start | Action | Stop
Reply = Opening | ModelCall | Feedback | Ending


@runtime_checkable
class EpisodicTask(Problems, Fallible, Protocol):
    """Many episodes are under way at once. Each has a number, and one request open at a time."""

    has_tools: bool
    is_agent: bool = False
    """It calls the model itself, and replies with those calls."""
    takes_turns: bool
    """It answers one request at a time, so that none can overtake a slow one."""
    is_apart: bool
    """All of the user's code is in other processes. It works while nobody listens, and any thread may ask."""

    def ask(self, episode: int, request: Request) -> None: ...

    def hear(self, seconds: float) -> tuple[int, Reply | Dropped] | None:
        """Some episode's reply, if one comes in that time."""
        ...

    def start_judging(
        self, prompt: Prompt, played: Sequence[Played]
    ) -> Later[list[tuple[Score, list[float]]]]:
        """For a group's episodes: the score, and the part of its reward that each turn earned."""
        ...
