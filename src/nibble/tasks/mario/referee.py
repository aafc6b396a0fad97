"""The game in nes-py, through the `step` of gym-super-mario-bros. Its word on a plan is final."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from nibble.tasks.mario.engine import LONGEST_SCENE, Inputs, Outcome, Position, check_level, needs_extra


def is_installed() -> bool:
    return all(find_spec(module) for module in ("nes_py", "gym_super_mario_bros"))


class Referee:
    state_bytes = 260_000

    def __init__(self, level: str) -> None:
        world, stage = map(int, check_level(level).split("-"))
        with needs_extra("the nes-py engine", " on Python 3.13 or later"):
            from gym_super_mario_bros import SuperMarioBrosEnv
        self.env = SuperMarioBrosEnv(target=(world, stage))
        self.env._skip_occupied_states = self._skip_scene
        _, info = self.env.reset()
        self.start = Position(self.env.dump_state(), Outcome(info["x_pos"]))

    def advance(
        self, position: Position, inputs: Inputs, watch: Callable[[Any], None] | None = None
    ) -> Position:
        """`watch` is shown the screen after each frame."""
        if position.outcome.ended:
            return position
        self.env.load_state(position.state)
        x, flag, dead, played = position.outcome
        for buttons in (buttons for buttons, frames in inputs for _ in range(frames)):
            screen, _, ended, _, info = self.env.step(buttons)
            played += 1
            if info["x_pos"] < 0x8000:  # Left of the level's start, x is negative and reads as huge.
                x = max(x, info["x_pos"])
            if watch:
                watch(screen)
            if ended or self.env.done:
                flag, dead = bool(info["flag_get"]), not info["flag_get"]
                break
        return Position(self.env.dump_state(), Outcome(x, flag, dead, played))

    def coast(self, frames: int, watch: Callable[[Any], None]) -> None:
        """Lets the game run on with no button held, which `step` refuses once an episode has ended."""
        for _ in range(frames):
            self.env._frame_advance(0)
            watch(self.env.screen)

    def _skip_scene(self) -> None:
        """The environment's own way through pipes and vines, but with a limit, which that lacks."""
        for _ in range(LONGEST_SCENE):
            if not self.env._is_busy:
                return
            self.env._runout_prelevel_timer()
            self.env._frame_advance(0)
        self.env.done = True
