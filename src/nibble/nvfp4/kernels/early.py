"""Lets a small kernel start while the one before it ends, which Hopper and later GPUs can do.

A decoding step is hundreds of kernels of a microsecond or two, and launching one takes about as long.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from nibble.nvfp4.gpus import capability


def early(device: torch.device) -> dict[str, Any]:
    """The options for launching a kernel that begins with `take_turn(EARLY)`."""
    possible = capability(device) >= (9, 0)
    return {"EARLY": possible, "launch_pdl": possible}


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Waits until all earlier kernels have ended, and lets the next one start.

    Only frozen weights may be loaded before.
    """
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
