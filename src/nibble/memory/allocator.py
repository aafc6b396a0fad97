"""Reading torch's allocator over the stretches of a piece of work, on a GPU or on the CPU."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.autograd import profiler


@dataclass
class Reading:
    """Bytes, counted from when the meter started. It is filled in once the meter has stopped."""

    held: int = 0
    """At the end of the stretch."""
    peak: int = 0
    reserved: int | None = None
    """The most that a GPU's allocator took from the driver, gaps included."""


class Meter:
    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._start = torch.cuda.memory_allocated() if self._on_gpu else 0
        self.readings: dict[str, Reading] = {}

    @contextmanager
    def stretch(self) -> Iterator[Reading]:
        self.readings[name := f"stretch {len(self.readings)}"] = reading = Reading()
        if not self._on_gpu:
            with profiler.record_function(name):
                yield reading
            return
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        yield reading
        torch.cuda.synchronize()
        reading.held = torch.cuda.memory_allocated() - self._start
        reading.peak = torch.cuda.max_memory_allocated() - self._start
        reading.reserved = torch.cuda.max_memory_reserved()


@contextmanager
def metered(device: str) -> Iterator[Meter]:
    gc.collect()  # Or an earlier model, freed on the way, would be subtracted.
    if device == "cuda":
        # Workspaces of earlier work would be used here without being counted.
        torch._C._cuda_clearCublasWorkspaces()
        yield Meter(device)
        return
    # The CPU's allocator keeps no total, but it tells the profiler of each block that comes and goes.
    meter = Meter(device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it reports the lack of a GPU as an error.
    with profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield meter
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    blocks = sorted(
        ((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"), key=lambda b: b[0]
    )
    totals = list(zip((time for time, _ in blocks), accumulate(size for _, size in blocks), strict=True))
    for event in events:
        if reading := meter.readings.get(event.name()):
            start, end = event.start_ns(), event.end_ns()
            reading.held = next((total for time, total in reversed(totals) if time <= end), 0)
            reading.peak = max([reading.held, *(total for time, total in totals if start <= time <= end)])
