"""RL on a user's prompts and reward function. docs/reference/rewards.md says how the function is called."""

from nibble.tasks.user.reward import TrainerState
from nibble.tasks.user.task import UserTask

__all__ = ["TrainerState", "UserTask"]
