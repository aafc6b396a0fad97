"""OpenAI's protocol over any source of tokens, for `nibble serve` and for agents in RL. It needs no torch.

A request is read into an `Ask`. Whoever samples it gives back `Piece`s, which are written as the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal, NamedTuple

from nibble.errors import Refusal
from nibble.system.extras import install_extra

Finish = Literal["stop", "length"]
Likeliest = Sequence[tuple[int, float]]
"""Tokens with their log-probabilities, the likeliest first."""


class Rejected(Refusal):
    """A refusal with an HTTP status. Any other is a 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message, code)
        self.status, self.code = status, code

    def __str__(self) -> str:
        return str(self.args[1])


@dataclass(frozen=True)
class Ask:
    prompts: Sequence[Sequence[int]]
    samples: int
    """Of each prompt."""
    max_tokens: int
    stop_tokens: frozenset[int]
    stop: tuple[str, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    """If the prompt is to be scored, with this many of the likeliest tokens at each position."""
    streams: bool = False

    @property
    def count(self) -> int:
        return len(self.prompts) * self.samples

    @property
    def needs_scoring(self) -> bool:
        """Of what the engine does not give, and a forward pass over the finished samples does."""
        return bool(self.top_logprobs) or self.prompt_logprobs is not None


class Scored(NamedTuple):
    logprobs: Sequence[float]
    likeliest: Sequence[Likeliest]


class Piece(NamedTuple):
    """The next tokens of one sample. One that `needs_scoring` comes in one piece."""

    number: int
    tokens: Sequence[int]
    logprobs: Sequence[float]
    finish: Finish | None = None
    likeliest: Sequence[Likeliest] = ()
    prompt: Scored | None = None
    """From its second token on."""


def require_extra(user: str, *more: str) -> None:
    """`more` are other modules of the extra `serve` that it needs."""
    needed = ("starlette", "uvicorn", *more)
    if missing := [name for name in needed if not (find_spec(name.partition(".")[0]) and find_spec(name))]:
        raise Refusal(f"{user} needs {' and '.join(missing)}, of the extra `serve`: {install_extra('serve')}")
