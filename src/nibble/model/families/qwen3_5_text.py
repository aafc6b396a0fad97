"""Dense Qwen3.5 and its successors: Qwen3-Next with no experts, and four projections into a delta net.

Their rotation has sections for an image's time, height and width. In text these three positions are one.
"""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config
from nibble.model.families.qwen3_next import CONVENTIONS, hybrid

__all__ = ["CONVENTIONS", "architecture"]


def architecture(config: Config) -> Architecture:
    return hybrid(config, None, by_head=False)
