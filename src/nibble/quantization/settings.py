"""How weights are rounded."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nibble.settings import Settings

FEWEST_TOKENS = 1024

Method = Literal["nearest", "search", "calibrated"]
MergeMethod = Literal[Method, "stochastic"]


class RoundingSettings(Settings):
    rounding: MergeMethod | None = None
    """By default `nearest`, and for a merge `calibrated` wherever that can run."""
    calibration: Path | None = None
    """A file of chats, prompts or plain text to calibrate on. Unset, the model writes its own."""
    calibration_tokens: Annotated[int, Field(ge=FEWEST_TOKENS, le=2**26)] | None = None
    """How much text to calibrate on. Unset, it is 16,384 tokens, or more for a model with experts."""
    activation_scales: bool = False
    """Also store a scale for the input of each layer, for servers that use 4-bit activations too."""
    seed: int = 0
    """Of the calibration text."""

    @model_validator(mode="after")
    def _calibrates_if_asked(self) -> Self:
        if self.rounding not in (None, "calibrated") and self.asks_for_calibration:
            raise ValueError(f"{self.asks_for_calibration} needs rounding calibrated, not {self.rounding}")
        return self

    @property
    def asks_for_calibration(self) -> str | None:
        """The first setting that only calibrated rounding can follow."""
        names = ("calibration", "calibration_tokens", "activation_scales")
        return next((name for name in names if getattr(self, name)), None)

    @property
    def chosen(self) -> str | None:
        """The first setting that says how to round."""
        return "rounding" if self.rounding else self.asks_for_calibration
