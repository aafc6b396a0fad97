"""How a user's rewards, environments and tools are run."""

from pydantic import PositiveFloat

from nibble.settings import Settings


class TaskSettings(Settings):
    reward_seconds: PositiveFloat = 60.0
    """The limit on one call of a reward, one `reset`, one `step`, or one turn's tool calls."""
    solved_reward: float = 1.0
    """If you set it, a sample counts as solved from this reward up. See docs/reference/rewards.md#result."""
