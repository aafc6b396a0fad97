"""Where a run's model comes from, and where its results go."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.data.sources import Source

Callback = Callable[[dict[str, Any]], Any]
"""It gets each step's line of the log, and ends the run by returning True."""


@dataclass(frozen=True)
class Job:
    model: str
    out: Path
    adapter: Path | None = None
    fresh: bool = False
    states: Path | None = None
    """Keeps the state here, under a hash of settings and inputs, and only until the run ends."""
    sampler: str | None = None
    """A running SGLang's URL, or `sglang` to start one. None is the embedded sampler."""
    data: Source | None = None
    reward: str | None = None
    eval_data: Source | None = None
    """These three name the inputs in run.json."""
    given: tuple[str, ...] = ()
    """The settings that were set, as against those left to a default or to the plan."""
    teacher: str | None = None
    """Distillation's: a model, an adapter's folder or a server's URL."""
    callbacks: tuple[Callback, ...] = ()
    loss: Callable[..., Any] | None = None
    """RL's, where it was given as the function itself."""
