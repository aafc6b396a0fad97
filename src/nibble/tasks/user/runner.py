"""Runs many calls of a user's code on one thread, as a plain script would, each within a time limit.

A call is a generator. It runs the user's plain code itself, and yields what is `async`, which then waits on
this thread's event loop beside the other calls. Nothing happens outside `Runner.work`.

A call's clock counts the time that it runs, and the time that it waits while no other call finishes. So a
call that queues for a lock, a semaphore or a core is not overdue while the queue moves.
"""

import asyncio
import inspect
import sys
import threading
import time
import types
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nibble.system.progress import notice
from nibble.tasks.user.deadline import Overdue, interrupting, own_time
from nibble.tasks.user.failure import Frames, Origin, frames_up_to
from nibble.tasks.user.lane import Lane

SECONDS_A_ROUND = 0.01
LONGEST_WAIT = 0.1
IDLE_SECONDS_UNSAID = 20
IDLE = (
    "Calls of your code spend their time waiting, and they run one at a time. To overlap them, make them "
    "`async`, or if they are thread-safe, set task_threads=64."
)

type Steps[T] = Generator[Awaitable[Any], Any, T]

_threads_own = threading.local()


def finish(result: Any) -> Steps[Any]:
    """What a function that may be `async` comes to."""
    return (yield result) if inspect.isawaitable(result) else result


@dataclass(eq=False)
class Call:
    steps: Steps[Any]
    done: Callable[[Any], None]
    """Gets what `steps` returns, or a Failure."""
    origin: Origin
    seconds: float
    lane: Lane
    key: int = -1
    resume: Callable[[], Any] | None = None
    worked: float = 0.0
    waited: float = 0.0
    hung_at: Frames | None = None
    is_open: bool = True


class Runner:
    def __init__(self, threads: int = 1, on_turn: Callable[[int], None] = lambda key: None) -> None:
        """With `threads`, plain code leaves this thread. `on_turn` hears whose code runs here, or -1."""
        self._threads, self._on_turn = threads, on_turn
        self._ready: deque[Call] = deque()
        self._awaiting: dict[Call, tuple[asyncio.Task[None], Any]] = {}
        self._on_threads: dict[Call, None] = {}
        self._running: tuple[Call, float, int] | None = None
        """The call, since when, and on which thread."""
        self._worked = self._idle = 0.0

    def submit(self, call: Call) -> None:
        self._ready.append(call)

    def cancel(self, call: Call) -> None:
        call.is_open = False
        if call in self._awaiting:
            self._awaiting.pop(call)[0].cancel()
            self._spin(0)  # Its `finally` begins.
        elif call in self._on_threads:
            del self._on_threads[call]
            call.lane.leave_thread()

    def work(self, seconds: float, wake: int | None = None) -> None:
        """One round. With no call to run it waits: for one, for `seconds`, or until `wake` can be read."""
        with interrupting(self._is_overdue, self._interrupt):
            began, has_run = time.monotonic(), False
            while self._can_run and time.monotonic() - began < SECONDS_A_ROUND:
                self._advance(self._ready.popleft())
                has_run = True
            if self._awaiting or self._on_threads:
                began, worked, cpu = own_time(), self._worked, time.process_time()
                self._spin(0 if has_run else min(seconds, LONGEST_WAIT), wake)
                self._count_wait(own_time() - began - (self._worked - worked), time.process_time() - cpu)
        self._on_turn(-1)

    @property
    def _can_run(self) -> bool:
        return bool(self._ready) and len(self._on_threads) < self._threads

    def _advance(self, call: Call) -> None:
        if not call.is_open:
            return
        resume = call.resume or partial(next, call.steps)
        if self._threads == 1:
            worked, cpu = call.worked, time.process_time()
            outcome = _outcome(partial(self._run, call, resume))
            if self._ready and call.hung_at is None:
                self._count_idle(call.worked - worked - 2 * (time.process_time() - cpu))
            self._go_on(call, outcome)
            return
        loop, self._on_threads[call] = _loop(), None

        def come_back(outcome: tuple[Any, BaseException | None]) -> None:
            self._on_threads.pop(call, None)
            self._go_on(call, outcome)
            loop.stop()

        call.lane.run_on_thread(lambda: loop.call_soon_threadsafe(come_back, _outcome(resume)))

    def _count_idle(self, seconds: float) -> None:
        """Of plain code that mostly waited, while other calls were held up."""
        before, self._idle = self._idle, self._idle + max(seconds, 0)
        if before < IDLE_SECONDS_UNSAID <= self._idle:
            notice(IDLE)

    def _go_on(self, call: Call, outcome: tuple[Any, BaseException | None]) -> None:
        awaitable, error = outcome
        if isinstance(error, KeyboardInterrupt):
            raise error
        if not call.is_open:
            return
        if call.hung_at is not None:  # Even if a bare `except` hid that, and made up a result.
            self._end(call, call.origin.overdue(call.seconds, call.hung_at))
        elif error is not None:
            for other in (*self._awaiting, *self._on_threads):
                other.waited = 0.0
            self._end(call, error.value if isinstance(error, StopIteration) else call.origin.raised(error))
        else:
            self._awaiting[call] = asyncio.Task(self._await(call, awaitable), loop=_loop()), awaitable

    def _end(self, call: Call, result: Any) -> None:
        self.cancel(call)
        call.done(result)

    async def _await(self, call: Call, awaitable: Awaitable[Any]) -> None:
        try:
            call.resume = partial(call.steps.send, await self._stepwise(call, awaitable))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # SystemExit would stop the loop.
            call.resume = partial(call.steps.throw, error)
        if self._awaiting.pop(call, None):
            self._ready.appendleft(call)
            asyncio.get_running_loop().stop()

    @types.coroutine
    def _stepwise(self, call: Call, awaitable: Any) -> Generator[Any, Any, Any]:
        """As `await`, but each stretch between two waits runs as the call's own."""
        steps = awaitable.__await__() if hasattr(awaitable, "__await__") else awaitable
        resume = partial(steps.send, None)
        while True:
            try:
                waits_for = self._run(call, resume)
            except StopIteration as stop:
                return stop.value
            try:
                resume = partial(steps.send, (yield waits_for))
            except BaseException as error:
                resume = partial(steps.throw, error)

    def _make_task(self, loop: Any, coroutine: Coroutine[Any, Any, Any], **options: Any) -> asyncio.Task[Any]:
        """A task that a call starts, as `gather` does, belongs to that call."""

        async def owned(call: Call) -> Any:
            return await self._stepwise(call, coroutine)

        if not self._running or options.get("eager_start"):
            return asyncio.Task(coroutine, loop=loop, **options)
        task = asyncio.Task(owned(self._running[0]), loop=loop, **options)
        task.add_done_callback(lambda _: coroutine.close())  # It may be cancelled before it began.
        return task

    def _run(self, call: Call, resume: Callable[[], Any]) -> Any:
        self._on_turn(call.key)
        with call.lane.own_generators():
            self._running = call, (began := own_time()), threading.get_ident()
            try:
                return resume()
            finally:
                self._running = None
                call.worked, self._worked = call.worked + (spent := own_time() - began), self._worked + spent
                self._on_turn(-1)

    def _spin(self, seconds: float, wake: int | None = None) -> None:
        loop = _loop()
        timer = loop.call_later(seconds, loop.stop)
        loop.set_task_factory(self._make_task)
        if wake is not None:
            loop.add_reader(wake, loop.stop)
        try:
            if asyncio._get_running_loop():  # As in a notebook. A thread runs one loop at a time.
                (helper := threading.Thread(target=_run_until_stopped, args=(loop,), daemon=True)).start()
                helper.join()
            else:
                _run_until_stopped(loop)
        finally:
            timer.cancel()
            loop.set_task_factory(None)
            if wake is not None:
                loop.remove_reader(wake)

    def _count_wait(self, seconds: float, cpu_seconds: float) -> None:
        seconds = min(max(seconds, 0), 10 * LONGEST_WAIT)  # More means that the process was suspended.
        if self._on_threads:  # Those that compute share the interpreter.
            seconds -= min(cpu_seconds, seconds) * (1 - 1 / len(self._on_threads))
        for call in (*self._awaiting, *self._on_threads):
            call.waited += seconds
            if call.is_open and call.worked + call.waited > call.seconds:
                self._end(call, call.origin.overdue(call.seconds, call.hung_at or self._waiting_at(call)))

    def _waiting_at(self, call: Call) -> Frames:
        if call in self._on_threads and call.lane.thread:
            return frames_up_to(sys._current_frames().get(call.lane.thread.ident or 0))
        frames, waiting = [], self._awaiting[call][1] if call in self._awaiting else None
        while frame := getattr(waiting, "cr_frame", None):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
            waiting = getattr(waiting, "cr_await", None)
        return frames

    def _is_overdue(self) -> bool:
        """A task may outlive its call, and then has the limit for each stretch."""
        if not (running := self._running) or running[2] != threading.main_thread().ident:
            return False
        call, began, _ = running
        return own_time() - began + call.is_open * call.worked > call.seconds

    def _interrupt(self, frame: types.FrameType) -> None:
        if self._running and frame.f_code.co_filename != __file__:
            self._running[0].hung_at = self._running[0].hung_at or frames_up_to(frame)
            raise Overdue


def _outcome(resume: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return resume(), None
    except BaseException as error:
        return None, error


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with suppress(SystemExit):  # Of a task that a call started. That call gets it too.
        loop.run_forever()


def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls of all runs, since a client's connections belong to their loop."""
    if not hasattr(_threads_own, "loop"):
        _threads_own.loop = asyncio.new_event_loop()
        weakref.finalize(threading.current_thread(), _threads_own.loop.close)
    return _threads_own.loop
