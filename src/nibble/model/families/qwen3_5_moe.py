"""The name of `qwen3_5_moe_text` beside its vision tower, which some copies keep when they drop the tower."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.families.qwen3_5_moe_text import architecture

__all__ = ["architecture"]
CONVENTIONS = Conventions(fused=True, vllm_experts="fused beside a tower", vllm_tables=True)
