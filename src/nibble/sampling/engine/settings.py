"""How the engine is sized."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from nibble.settings import Settings


class EngineSettings(Settings):
    seats: PositiveInt = 256
    """The batch slots: the most sequences that one replica samples at a time. The others wait."""
    cache_gb: PositiveFloat | None = None
    """The most memory for the cache. Unset, it goes by what is free."""
    cache_dtype: Literal["auto", "fp8"] = "auto"
    """With `fp8`, keys and values take a byte each, and samples stray further from the trainer."""
    graphs: bool = True
    """On a GPU, replay each step as a CUDA graph."""
    replay: bool = True
    """In RL in bf16, train through the experts that the sampler chose. A pipeline does not."""

    @property
    def fp8(self) -> bool:
        return self.cache_dtype == "fp8"
