"""Saves that run beside training. It waits for the copy to the host, and a thread does the writing."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from nibble.checkpoint.adapter import is_trained_here, save_adapter
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.lora.adapters import extract_adapter
from nibble.system.free_memory import host_bytes
from nibble.system.progress import activity, notice
from nibble.train.run import state
from nibble.train.run.job import Job

MOST_WAITING = 8
"""Each holds its copy in the host's memory."""
SECONDS_WORTH_TELLING = 1

Write = Callable[[], None]


class Saves:
    """Every rank calls `state` and `adapter`, and the first one writes."""

    def __init__(self, job: Job, model: LanguageModel, states: Path, template: dict[str, Any] | None) -> None:
        self._job, self._model, self._states, self._template = job, model, states, template
        self._thread = ThreadPoolExecutor(1, "nibble-save")
        self._waiting: deque[Future[None]] = deque()
        self._failures: dict[Path, OSError | Refusal] = {}
        self._unwritten: dict[Path, Write] = {}
        self.step = 0
        """That of the newest state which is whole on disk."""

    @property
    def is_busy(self) -> bool:
        return not all(write.done() for write in self._waiting)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def state(self, step: int, tensors: state.Tensors, record: Mapping[str, Any], log: str) -> None:
        size = state.state_bytes(tensors)
        layers, record = state.gather(tensors, self._model.ranks), json.loads(json.dumps(record))
        # Without room for a whole copy, training waits while each layer is copied and written.
        has_room = self._model.ranks.is_first and host_bytes() > 2 * size
        copied = list(layers) if has_room else layers

        def write() -> None:
            state.write_state(self._states, step, copied, size, record, log)
            self.step = step

        if has_room:
            self._start(self._states, write)
        elif self._model.ranks.is_first:
            self._attempt(self._states, write)
        deque(layers, maxlen=0)

    def adapter(self, name: str, parts: Mapping[str, Tensor] | None = None) -> None:
        """Of the present weights, or of `parts`."""
        adapter, folder = extract_adapter(self._model, self._job.model, parts), self._job.out / name

        def write() -> None:
            self._unwritten[folder] = write
            if not is_trained_here(folder):
                raise Refusal(f"someone put another adapter in {folder}; move it, and run again")
            save_adapter(folder, replace(adapter.without_zeros(), template=self._template), is_own=True)
            del self._unwritten[folder]

        if self._model.ranks.is_first:
            self._start(folder, write)

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Round the parts of one save. It first tries again the adapters that could not be written."""
        began = time.monotonic()
        self.wait()
        for folder, write in list(self._unwritten.items()):
            self._start(folder, write)
        with activity("saving"):
            yield
        waited = time.monotonic() - began

        def tell() -> None:
            if (seconds := time.monotonic() - began) >= SECONDS_WORTH_TELLING and not self._failures:
                notice(f"Step {step} was saved in {seconds:.1f} s, of which training waited {waited:.1f}.")

        if self._model.ranks.is_first:
            self._waiting.append(self._thread.submit(tell))

    def wait(self, leaving: int = 0) -> None:
        with activity("saving"):
            while len(self._waiting) > leaving:
                self._waiting.popleft().result()

    def require_written(self) -> None:
        self.wait()
        for failure in self._failures.values():
            raise failure

    def close(self) -> None:
        self._thread.shutdown()

    def _start(self, path: Path, write: Write) -> None:
        self._waiting.append(self._thread.submit(self._attempt, path, write))
        self.wait(leaving=MOST_WAITING)

    def _attempt(self, path: Path, write: Write) -> None:
        try:
            write()
            self._failures.pop(path, None)
        except (OSError, Refusal) as error:
            error.__context__ = None  # Its traceback, like this one's, would keep the copy alive.
            self._failures[path] = error.with_traceback(None)
            stands = f"The state of step {self.step} stands" if self.step else "No state is saved yet"
            notice(f"Warning: a save to {path} failed: {error}. {stands}, and the next save tries again.")
