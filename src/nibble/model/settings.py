"""How a model is held and adapted. What the model *is* comes from its config.json."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nibble.settings import Settings

ALL_LINEAR = "all-linear"


class LoraSettings(Settings):
    rank: PositiveInt = 64
    alpha: PositiveFloat = 64.0
    targets: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    experts: Literal["each", "shared-outer", "none"] = "each"
    dtype: Literal["bf16", "fp32"] = "bf16"

    @field_validator("targets", mode="before")
    @classmethod
    def _take_all_linear_alone(cls, value: Any) -> Any:
        return (value,) if value == ALL_LINEAR else value


class ParallelSettings(Settings):
    tp: PositiveInt = 1
    ep: PositiveInt = 1
    etp: PositiveInt = 1


class ModelSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    backend: Literal["auto", "torch", "triton", "te"] = "auto"
    layouts: Literal[1, 2] = 1
    recompute: bool | None = None
    recomputed_layers: NonNegativeInt | None = None
    """Where `recompute` is unset. If this is unset too, a run takes it from the memory plan."""
    parallel: ParallelSettings = ParallelSettings()

    def recomputes(self, layer: int) -> bool:
        """The first layers, since backward comes to them when the later ones' activations have gone."""
        return layer < (self.recomputed_layers or 0) if self.recompute is None else self.recompute
