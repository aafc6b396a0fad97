"""How the engine is sized."""

from pydantic import PositiveFloat, PositiveInt

from nibble.settings import Settings


class EngineSettings(Settings):
    seats: PositiveInt = 256
    """The batch slots: the most sequences that one replica samples at a time. The others wait."""
    cache_gb: PositiveFloat | None = None
    """The most memory for the cache. Unset, it goes by what is free."""
    graphs: bool = True
    """On a GPU, replay each step as a CUDA graph."""
