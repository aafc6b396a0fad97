"""How weights are rounded."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nibble.errors import Refusal
from nibble.settings import Settings

FEWEST_TOKENS = 1024

Method = Literal["nearest", "search", "calibrated"]
MergeMethod = Literal[Method, "stochastic"]


class CannotCalibrate(Refusal):
    """It may come after the work has begun. Another way of rounding would not meet it."""


class RoundingSettings(Settings):
    rounding: MergeMethod | None = None
    """Unset, it is `calibrated` if that can run and takes at most 30 minutes, and otherwise `search`. A merge
    into NVFP4 is `calibrated` wherever that can run, and otherwise `stochastic`, like one into bf16."""
    calibration: Path | None = None
    """A file of chats, prompts or plain text to calibrate on. Unset, the model writes its own. If `rounding`
    is unset too, a merge first tries the file that its adapter was trained on."""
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
