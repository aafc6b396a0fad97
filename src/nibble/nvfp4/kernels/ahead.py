"""Compiles Triton's kernels side by side, ahead of their first use. All that bends its launches is here.

A rehearsal runs the real code with no launch, and notes the kernels that Triton's cache lacks. Forked
processes then compile those into that cache, while this one goes on. Whatever they leave undone, or fail at,
is compiled at its launch as usual. Threads would not do, since a quarter of a compile holds the GIL.
"""

import copy
import fcntl
import gc
import mmap
import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction, KernelInterface

from nibble.system.free_memory import host_bytes

MOST_WORKERS = 16
BYTES_A_WORKER = 10**9
SECONDS_TO_COMPILE = 300
"""A worker that takes longer over one kernel is taken to hang."""

Key = tuple[str, str, str]
Job = tuple[Any, dict[str, Any]]
"""A source, and the other arguments of `triton.compile`."""

_here = threading.local()
_queued: dict[Key, tuple["_Queue", int]] = {}


def is_rehearsing() -> bool:
    """Then nothing may be launched, and no result means anything."""
    return getattr(_here, "jobs", None) is not None


def compile_for(rehearsals: Sequence[Callable[[], object]]) -> list[str]:
    """Returns once the workers have started, with the errors of those that ended early.

    Kernels are taken in the order in which they came up.
    """
    jobs, errors = dict[Key, Job](), []
    for rehearse in rehearsals if (most := _most_workers()) else ():
        try:
            with _rehearsing(jobs):
                rehearse()
        except Exception:
            errors.append(traceback.format_exc())
    if jobs := {key: job for key, job in jobs.items() if key not in _queued}:
        with suppress(Exception):  # A daemon, for one, may have no children.
            queue = _Queue(list(jobs.values()))
            _queued.update({key: (queue, number) for number, key in enumerate(jobs)})
            queue.start(min(most, len(jobs)))
    return errors


def _most_workers() -> int:
    return min(len(os.sched_getaffinity(0)) - 1, host_bytes() // BYTES_A_WORKER, MOST_WORKERS)


@contextmanager
def _rehearsing(jobs: dict[Key, Job]) -> Iterator[None]:
    """Backward stays on this thread. Other threads launch as ever."""
    interface: Any = KernelInterface
    launcher = interface.__getitem__

    def noting(kernel: Any, grid: Any) -> Any:
        return partial(_note, kernel, grid=grid) if is_rehearsing() else launcher(kernel, grid)

    _here.jobs, interface.__getitem__ = jobs, noting
    try:
        with _Zeros(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _here.jobs, interface.__getitem__ = None, launcher


class _Zeros(TorchDispatchMode):
    """No kernel fills its result, and torch may go on to index by it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func.__name__.startswith(("empty", "new_empty")) else result


def _note(kernel: Any, *arguments: Any, **options: Any) -> None:
    if isinstance(kernel, JITFunction):  # An autotuner would time launches that do nothing.
        function: Any = kernel
        function.device_caches[triton.runtime.driver.active.get_current_device()]  # This sets `compile`.
        function.compile = _compile
        function.run(*arguments, warmup=True, **options)


class _NotCached(Exception):
    pass


def _not_cached(*_: Any, **__: Any) -> None:
    raise _NotCached


def _compile(source: Any, **options: Any) -> Any:
    """In place of `triton.compile`, for good, in each kernel that was rehearsed."""
    key = source.hash(), str(options.get("target")), str(options.get("options"))
    if not is_rehearsing():
        queue, number = _queued.pop(key, (None, 0))
        if queue:
            queue.take_over(number)
        return triton.compile(source, **options)
    if key not in _here.jobs:
        probe = copy.copy(source)
        probe.make_ir = _not_cached
        with suppress(_NotCached):
            return triton.compile(probe, **options)
        _here.jobs[key] = source, options
    return None


class _Queue:
    """A worker holds the lock on a job's byte of a file while it is at it. A lock ends with its process."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self._is_taken, self._owner = jobs, mmap.mmap(-1, len(jobs)), os.getpid()
        self._locks = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the queue)
        weakref.finalize(self, self._locks.close)

    def start(self, count: int) -> None:
        """They end with this process. A thread that waited for them could abort its exit."""
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=self._work, daemon=True) for _ in range(count)]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of other threads.
            for worker in workers:
                worker.start()

    def take_over(self, number: int) -> None:
        """Waits for the worker that has the job. If none has, none will."""
        with suppress(OSError), self._locked(number, fcntl.LOCK_EX):
            self._is_taken[number] = True

    def _work(self) -> None:
        """It must not call CUDA, so it collects none of its parent's tensors."""
        gc.disable()
        for each in signal.valid_signals():
            if callable(signal.getsignal(each)):
                signal.signal(each, signal.SIG_DFL)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for number, (source, options) in enumerate(self._jobs):
            with suppress(Exception), self._locked(number, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not self._is_taken[number] and os.getppid() == self._owner:
                    self._is_taken[number] = True
                    signal.alarm(SECONDS_TO_COMPILE)
                    kernel = triton.compile(source, **options)
                    triton.runtime.driver.active.launcher_cls(source, kernel.metadata)  # gcc builds it.
        os._exit(0)

    @contextmanager
    def _locked(self, number: int, how: int) -> Iterator[None]:
        fcntl.lockf(self._locks, how, 1, number)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, number)
