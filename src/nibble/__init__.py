"""LoRA fine-tuning and RL over mixture-of-experts models whose weights stay in NVFP4."""

import importlib
from typing import TYPE_CHECKING, Any

from nibble.errors import Refusal

if TYPE_CHECKING:
    from nibble.api import distill, dpo, evaluate, export, generate, load, quantize, rl, sft

__all__ = ["Refusal", "distill", "dpo", "evaluate", "export", "generate", "load", "quantize", "rl", "sft"]


def __getattr__(name: str) -> Any:
    """Deferred, so that a part such as the report can be imported without the rest."""
    if name not in __all__:
        raise AttributeError(f"module 'nibble' has no attribute {name!r}")
    return getattr(importlib.import_module("nibble.api"), name)
