"""The settings under `sglang.`. docs/sglang.md says what each one does."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nibble.model.settings import LoraSettings
from nibble.settings import Settings

OWN_SERVER = "sglang"
"""In place of a URL: nibble starts the server."""


class SglangSettings(Settings):
    # Of a server that nibble starts.
    python: str | None = None
    cards: tuple[NonNegativeInt, ...] = ()
    tp: PositiveInt | None = None
    flags: tuple[str | int | float, ...] = ()

    # Of the sampler.
    in_flight: Annotated[int, Field(ge=1, le=512)] = 256
    retries: NonNegativeInt = 3
    start_seconds: PositiveFloat = 3600.0
    return_seconds: PositiveFloat = 300.0
    request_seconds: PositiveFloat = 900.0
    tolerance: PositiveFloat = 0.3
    replay: bool = True


class ServeSettings(Settings):
    sglang: SglangSettings = SglangSettings()
    lora: LoraSettings = LoraSettings()
