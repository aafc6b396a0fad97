"""The game as an environment, with Gymnasium's `reset` and `step` over text."""

from collections.abc import Mapping
from functools import cache
from threading import Lock
from typing import Any

from nibble.errors import Refusal
from nibble.system.text import fold
from nibble.tasks.mario.emulators import open_engine
from nibble.tasks.mario.engine import BUTTONS, Emulator, Inputs, Outcome, check_level
from nibble.tasks.mario.plans import Plan
from nibble.tasks.mario.sighted.sight import describe, is_in_the_air
from nibble.tasks.mario.sighted.starts import MOST_UNSEEN, Start, training_start, unseen_start

DASH = BUTTONS["right"] | BUTTONS["B"]
JUMP = DASH | BUTTONS["A"]
MOVES: dict[str, Inputs] = {
    "run": ((DASH, 8),),
    "hop": ((JUMP, 6), (DASH, 2)),  # The game takes no new jump until A has been let go.
    "leap": ((JUMP, 26), (DASH, 2)),
}
FRAMES_A_GLANCE = 2  # Between two looks at whether Mario has landed.
LONGEST_FLIGHT = 200  # Frames. Under water he need never land.
MOST_IDLE_MOVES = 4

# Progress itself earns nothing. Paid by the turn, it favours the longest move whatever lies ahead.
LOSS, IDLE = -1.0, -0.3

_ONE_AT_A_TIME = Lock()  # Episodes share a level's engine, which takes far longer to open than to play.


class SightedMario:
    """A row of data may name a `level`, and the number of an `unseen` start. Otherwise the seed picks one."""

    keeps_history = False

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        self._level, start = _read_options(options or {}, seed)
        with _ONE_AT_A_TIME:
            self._engine = _engine(self._level)
        while True:
            self._position, self._idle_moves = self._engine.start, 0
            self._inputs: list[tuple[int, int]] = []
            self.hold(start.inputs)
            if not self.outcome.ended:
                return describe(self._position.state), {}
            start = Start(start.wait // 2, start.walk // 2, start.run // 2)  # Some levels open on a ledge.

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Plays a move until Mario has landed. Any other text loses the game."""
        before, move = self.outcome.x, MOVES.get(action.strip())
        if move:
            self.hold(move)
            self._land()
        x, flag, dead, _ = self.outcome
        self._idle_moves = 0 if x > before else self._idle_moves + 1
        lost = not flag and (dead or not move or self._idle_moves >= MOST_IDLE_MOVES)
        reward = (LOSS if lost else 0.0) + (IDLE if x == before else 0.0)
        info = {"solved": flag, "x": x}
        return describe(self._position.state), reward, flag or lost, False, info

    @property
    def outcome(self) -> Outcome:
        return self._position.outcome

    @property
    def plan(self) -> Plan:
        """All the buttons since the level began, for `nibble play`."""
        return Plan(self._level, list(self._inputs))

    def hold(self, inputs: Inputs) -> None:
        with _ONE_AT_A_TIME:
            self._position = self._engine.advance(self._position, inputs)
        for buttons, frames in inputs:
            continues = self._inputs and self._inputs[-1][0] == buttons
            self._inputs.append((buttons, frames + (self._inputs.pop()[1] if continues else 0)))

    def _land(self) -> None:
        for _ in range(LONGEST_FLIGHT // FRAMES_A_GLANCE):
            if self.outcome.ended or not is_in_the_air(self._position.state):
                return
            self.hold([(DASH, FRAMES_A_GLANCE)])


@cache
def _engine(level: str) -> Emulator:
    return open_engine("fast", level)


def _read_options(options: Mapping[str, Any], seed: int | None) -> tuple[str, Start]:
    options = {fold(name): value for name, value in options.items()}
    if unknown := sorted(options.keys() - {"level", "unseen"}):
        raise Refusal(f"sighted Mario's rows may have a level and an unseen start, not {unknown[0]!r:.40}")
    level, unseen = options.get("level"), options.get("unseen")
    level = "1-1" if level is None else check_level(level)
    if unseen is None or unseen == "":
        return level, training_start(seed)
    if not str(unseen).isdecimal() or int(unseen) >= MOST_UNSEEN:
        raise Refusal(f"unseen must be a whole number from 0 to {MOST_UNSEEN - 1}, not {unseen!r:.40}")
    return level, unseen_start(int(unseen))
