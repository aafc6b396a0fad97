"""The name of `qwen3_5_text` beside its vision tower, which some copies keep when they drop the tower."""

from nibble.model.families.qwen3_5_text import architecture

__all__ = ["architecture"]
