"""How the kernels share out groups whose sizes only the GPU knows.

A kernel starts a fixed number of programs. Each counts the tiles of the experts in order, and takes
every n-th. So the host never reads `ends`, and an empty group costs one load.
"""

from functools import cache

import torch
import triton
import triton.language as tl

# On the host, Triton's own `cdiv` and `next_power_of_2` take microseconds, which adds up over a step.
power_of_2 = cache(triton.next_power_of_2)


@cache
def multiprocessors(device: torch.device) -> int:
    # Triton's interpreter runs programs one after another on the CPU, where a few are enough.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@triton.jit
def group_end(ends: tl.tensor, expert: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where an expert's rows end. Without `ends` there is one group. No `ends` can lead outside x."""
    if ends is None:  # noqa: SIM108 (Triton compiles only the branch taken)
        end = tokens
    else:
        end = tl.minimum(tl.maximum(tl.load(ends + expert), 0), tokens)
    return end
