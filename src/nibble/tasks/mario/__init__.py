"""Super Mario Bros. as an RL task: the model writes a plan, and the game scores it."""

from nibble.tasks.mario.task import MarioTask

__all__ = ["MarioTask"]
