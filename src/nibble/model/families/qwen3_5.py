"""The name of `qwen3_5_text` beside its vision tower, which some copies keep when they drop the tower."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.families.qwen3_5_text import architecture

__all__ = ["architecture"]
CONVENTIONS = Conventions(vllm_tables=True)
