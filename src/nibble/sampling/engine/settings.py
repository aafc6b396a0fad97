"""How the engine is sized. docs/sampling.md says what each setting does."""

from pydantic import PositiveFloat, PositiveInt

from nibble.settings import Settings


class EngineSettings(Settings):
    seats: PositiveInt = 256
    cache_gb: PositiveFloat | None = None
    graphs: bool = True
