"""How weights are rounded. docs/quantize.md says what each setting does."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nibble.settings import Settings

FEWEST_TOKENS = 1024

Method = Literal["nearest", "search", "calibrated"]


class RoundingSettings(Settings):
    rounding: Method | None = None
    """By default `nearest`, and for a merge `calibrated` wherever that can run."""
    calibration: Path | None = None
    calibration_tokens: Annotated[int, Field(ge=FEWEST_TOKENS, le=2**26)] | None = None
    activation_scales: bool = False
    seed: int = 0

    @model_validator(mode="after")
    def _calibrates_if_asked(self) -> Self:
        if self.rounding in ("nearest", "search") and self.asks_for_calibration:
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
