"""Kimi K2: DeepSeek-V3 under another name."""

from nibble.model.families.deepseek_v3 import architecture

__all__ = ["architecture"]
