"""The name under which Qwen3.8-Flash-Next was released. Its arithmetic is that of `qwen4_moe`."""

from nibble.model.families.qwen4_moe import CONVENTIONS, architecture

__all__ = ["CONVENTIONS", "architecture"]
