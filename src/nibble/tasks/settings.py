"""How a user's rewards, environments and tools are run."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from nibble.settings import Settings


class TaskSettings(Settings):
    reward_seconds: PositiveFloat = 60.0
    """The limit on one call of a reward, one `reset`, one `step`, or one turn's tool calls. The wait for
    other calls or for a core does not count."""
    solved_reward: float = 1.0
    """If you set it, a sample counts as solved from this reward up. See docs/reference/rewards.md#result."""
    reward_retries: Annotated[int, Field(ge=0, le=10)] = 2
    """How often a reward or an environment that fails is tried again, after 0, 1, 3, 7, ... seconds. Then
    its group or episode is dropped. One that hangs is tried again once at most."""
    max_failure_share: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The run saves and stops when more than this share of the episodes of its last five steps were dropped,
    in three of those steps or more. At 0, the first that is dropped stops it."""
    max_tool_errors: PositiveInt | None = 20
    """The run saves and stops when a tool has raised this often, in three groups or more, and has never
    worked. With null it goes on."""
    concurrent_groups: PositiveInt = 64
    """The most groups that rewards score at once. Lower it for a judge with a rate limit."""
    task_threads: Annotated[int, Field(ge=1, le=2**16)] = 1
    """At 1, rewards, environments and tools that are not `async` run one call at a time, on the thread that
    loaded them. Above 1, this many run at once on other threads, so they must be thread-safe."""
