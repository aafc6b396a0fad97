"""A user's function or class, given as itself or as `FILE.py:NAME`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nibble.errors import Refusal
from nibble.tasks.user.failure import is_finite_number
from nibble.tasks.user.fingerprint import fingerprint
from nibble.tasks.user.function import is_environment, name_of
from nibble.tasks.user.process import UserProcess
from nibble.tasks.user.worker import Named

Given = str | Callable[..., Any]


@dataclass(frozen=True)
class UserCode:
    name: str
    code: Any
    """As it was given, or for a file, the `UserProcess` that has loaded it."""
    digest: str
    weight: float = 1.0

    @classmethod
    def open(cls, given: Given, weight: float | None = None, what: str = "reward") -> Self:
        """A file's may end in `=WEIGHT`."""
        if not (isinstance(given, str) or callable(given)):
            advice = "; give its class, since each episode gets its own" if hasattr(given, "reset") else ""
            raise Refusal(f"{what} must be a function, a class or FILE.py:NAME, not {given!r:.60}{advice}")
        if not isinstance(given, str):
            return cls(name_of(given), given, fingerprint(given), 1.0 if weight is None else weight)
        file, name, written = split(given)
        if written is not None and weight is not None:
            raise Refusal(f"{given} has a weight of its own, and another in reward_weights")
        named = Named(file, name, file.read_bytes())
        digest = hashlib.sha256(f"{name}:".encode() + named.source).hexdigest()
        weight = next(value for value in (written, weight, 1.0) if value is not None)
        return cls(name, UserProcess(named), digest, weight)

    @property
    def is_environment(self) -> bool:
        return self.code.is_environment if isinstance(self.code, UserProcess) else is_environment(self.code)


def open_sources(listed: Sequence[Given], weights: Sequence[float] | None) -> list[UserCode]:
    if weights is None:
        return list(map(UserCode.open, listed))
    if not isinstance(weights, list | tuple) or not all(map(is_finite_number, weights)):
        raise Refusal(f"reward_weights must be a list of finite numbers, not {weights!r:.60}")
    if len(weights) != len(listed):
        raise Refusal(f"there are {len(weights)} reward_weights for {len(listed)} rewards")
    return list(map(UserCode.open, listed, map(float, weights)))


def joint_digest(sources: Sequence[UserCode]) -> str:
    """That of a lone reward is its own, as stored runs have it."""
    if len(sources) == 1 and sources[0].weight == 1:
        return sources[0].digest
    return hashlib.sha256(repr([(source.digest, source.weight) for source in sources]).encode()).hexdigest()


def split(given: str) -> tuple[Path, str, float | None]:
    path, _, weighted = given.rpartition(":")
    name, has_weight, written = weighted.partition("=")
    if not path or not name.isidentifier():
        raise Refusal(f"a function or a class is given as FILE.py:NAME, not {given!r}")
    try:
        weight = float(written) if has_weight else None
    except ValueError:
        weight = math.nan
    if weight is not None and not is_finite_number(weight):
        raise Refusal(f"the weight of {name} must be a number such as 0.5, not {written!r}")
    file = Path(path).expanduser()
    if not file.is_file():
        raise Refusal(f"there is no file {file} to load {name} from")
    return file.resolve(), name, weight
