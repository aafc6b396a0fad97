"""Plays each episode on a thread of its own, so that one that waits holds up no other."""

import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue

from nibble.tasks.environment import Ending, Reply, Request, Start
from nibble.tasks.user.function import Failure, bare, code_of, describe, frames_of, user_line
from nibble.tasks.user.play import Cast, Play
from nibble.tasks.user.tools import Misfit, finish

Deliver = Callable[[int, Reply | Failure], None]


class Host:
    def __init__(self, cast: Cast, file: Path | None = None, deliver: Deliver | None = None) -> None:
        """Without `deliver`, replies wait for `receive`."""
        self._cast = cast
        makers = cast.environment.values() if isinstance(cast.environment, Mapping) else [cast.environment]
        self._makers = list(filter(None, makers))
        first = bare([*self._makers, *cast.tools][0])
        code = code_of(getattr(first, "reset", first))
        self._file = file or (Path(code.co_filename) if code else None)
        self._place = str(self._file or "no file")
        self._replies: SimpleQueue[tuple[int, Reply | Failure]] = SimpleQueue()
        self._deliver = deliver or (lambda *reply: self._replies.put(reply))
        self._playing: dict[int, tuple[threading.Thread, SimpleQueue[Request | None]]] = {}

    def check(self) -> tuple[bool, bool] | Failure:
        """Whether there are tools, and whether the environment gives a reward."""
        cast = self._cast
        # Gymnasium's class can be judged as it is. What a factory makes, or TRL's class, must be seen.
        is_plain = not cast.is_factory and hasattr(bare(cast.environment), "step")
        try:
            if is_plain and not hasattr(bare(cast.environment), "reset"):
                raise Misfit("has a step method, but no reset")
            made = [] if is_plain else [make() for make in self._makers]
            if lacking := [instance for instance in made if not callable(getattr(instance, "reset", None))]:
                raise Misfit(f"made a {type(lacking[0]).__name__}, which has no reset method")
            boxes = list(map(cast.toolbox, made or [None]))
            for instance in made:
                if cast.steps(instance) and hasattr(instance, "close"):
                    finish(instance.close())
        except Exception as error:
            return self._failure(error)
        rewards = is_plain or any(cast.steps(each) or hasattr(each, "get_reward") for each in made)
        return any(box.schemas for box in boxes), rewards

    def send(self, episode: int, request: Request) -> None:
        if isinstance(request, Start):
            requests: SimpleQueue[Request | None] = SimpleQueue()
            thread = threading.Thread(target=self._play, args=(episode, requests), daemon=True)
            self._playing[episode] = thread, requests
            thread.start()
        self._playing[episode][1].put(request)

    def receive(self, seconds: float) -> tuple[int | None, Reply | Failure] | None:
        try:
            return self._replies.get(timeout=seconds)
        except Empty:
            return None

    def place_of(self, episode: int) -> str:
        frame = (
            sys._current_frames().get(self._playing[episode][0].ident or 0)
            if episode in self._playing
            else None
        )
        frames = (
            [(entry.filename, entry.lineno or 0) for entry in traceback.extract_stack(frame)] if frame else []
        )
        return user_line(frames, self._file) or self._place

    def close(self) -> None:
        """A thread that hangs cannot be ended, but does not keep Python from exiting."""
        for _, requests in list(self._playing.values()):
            requests.put(None)

    def _play(self, episode: int, requests: SimpleQueue[Request | None]) -> None:
        play = Play(self._cast)
        while request := requests.get():
            reply: Reply | Failure
            try:
                reply = play.answer(request)
            except BaseException as error:
                reply = self._failure(error, "episode" if play.is_made else "making")
            if is_last := isinstance(reply, Ending | Failure):
                del self._playing[episode]
            self._deliver(episode, reply)
            if is_last:
                return

    def _failure(self, error: BaseException, kind: str = "making") -> Failure:
        cause = str(error) if isinstance(error, Misfit) else f"raised {describe(error)}"
        return Failure(kind, cause, user_line(frames_of(error), self._file) or self._place)
