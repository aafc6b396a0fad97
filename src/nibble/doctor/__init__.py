"""Checks, in minutes, of what would otherwise fail an hour into a run."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from nibble.errors import Refusal


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "failed", "skipped"]
    detail: str

    @classmethod
    def judge(cls, check: str, passed: bool, detail: str) -> Self:
        return cls(check, "ok" if passed else "failed", detail)


def guarded(check: str, findings: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A check that raises has failed, and the others still run."""
    try:
        yield from findings()
    except Exception as error:
        cause = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
        yield Finding(check, "failed", " ".join(cause.split()))
