"""Where a run's log is copied to."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from nibble.settings import Settings


class TrackerSettings(Settings):
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also log to `tensorboard`, `wandb` or both. Each needs the extra of its name."""
    run_name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = None
    """The run's name in Weights & Biases. Unset, it is `WANDB_NAME`, or else the name of the run's folder."""

    @field_validator("trackers", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: Any) -> Any:
        return ([] if value == "none" else [value]) if isinstance(value, str) else value
