"""A sampler with hardware of its own, which can sample while the trainer works."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from nibble.sampling import Asker, IsOver, Rollout, Sampling

Pending = Callable[[], list[list[Rollout]] | None]
"""Waits for the rollouts. It gives None if sampling them failed, and `sample` then mends that or says why."""


@runtime_checkable
class BackgroundSampler(Protocol):
    def start(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
    ) -> Pending:
        """As `sample`, but it returns once the sampler has the weights, and the trainer may change them.

        Every rank calls, and calls the result.
        """
        ...

    def start_conversing(self, asker: Asker, episodes: int) -> Callable[[], bool]:
        """The same for `converse`. Another thread uses the `asker`. The result says whether all went well."""
        ...
