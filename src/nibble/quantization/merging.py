"""Rounding a packed base plus a small update, so that the update is not rounded away.

The base lies on the grid, so its own codes are the nearest, and even error feedback moves few of them. The
update is therefore exaggerated before rounding, until the result changes the outputs as much as it should.
"""

from dataclasses import fields

import torch
from torch import Tensor

from nibble.nvfp4 import Packed, dequantize
from nibble.nvfp4.format import LARGEST_BLOCK_SCALE, LARGEST_CODE
from nibble.quantization.feedback import Metric, round_with_feedback
from nibble.quantization.grid import tensor_scale_for

MOST_DOUBLINGS = 8.0
TRIES = 7
CLOSE_ENOUGH = 0.05
MOST_CLIPPING = (
    1.15  # The base's tensor scale stays while the largest value is at most this far out of range.
)


def round_merged(merged_EOI: Tensor, update_EOI: Tensor, base: Packed, moments_EII: Tensor) -> Packed:
    """A `base` whose tensor scale is 0 had none that its fused matrices shared."""
    metric, amax_E = Metric.of(moments_EII), merged_EOI.abs().amax((1, 2))
    stays_E = amax_E < MOST_CLIPPING * LARGEST_CODE * LARGEST_BLOCK_SCALE * base.tensor_scale
    tensor_scale_E = base.tensor_scale.where(stays_E, tensor_scale_for(amax_E))
    own_scales_EON = base.block_scales.view(torch.float8_e4m3fn).float().clamp_min_(2.0**-9)
    effect_EOI = update_EOI @ moments_EII
    size_E = (effect_EOI * update_EOI).sum((1, 2))

    def attempt(doublings_E: Tensor) -> tuple[Packed, Tensor]:
        """Also how much more than the update came through, as a share of it."""
        target_EOI = merged_EOI + (doublings_E.exp2() - 1)[:, None, None] * update_EOI
        packed = round_with_feedback(target_EOI, metric, tensor_scale_E, own_scales_EON)
        error_E = dequantize(packed, torch.float32).sub_(merged_EOI).mul_(effect_EOI).sum((1, 2))
        return packed, (error_E / size_E).where(stays_E & (size_E > 0), 0.0)

    low_E = torch.zeros_like(size_E)
    best, short_E = attempt(low_E)
    high_E, over_E = low_E + MOST_DOUBLINGS, torch.full_like(low_E, torch.inf)
    miss_E = -short_E
    for _ in range(TRIES - 1):
        if not (open_E := miss_E > CLOSE_ENOUGH).any():
            break
        # The share kept grows about as a power of the exaggeration.
        below_E, above_E = (short_E + 1).clamp_min(0.02).log(), (over_E + 1).log()
        share_E = (below_E / (below_E - above_E)).nan_to_num(0.5).clamp(0.15, 0.85)
        unbounded_E = (low_E + (-below_E / 2).clamp(0.2, 2.0)).clamp_max(MOST_DOUBLINGS)
        doublings_E = low_E.lerp(high_E, share_E).where(over_E.isfinite(), unbounded_E)
        packed, excess_E = attempt(doublings_E)
        better_E, is_low_E = open_E & (excess_E.abs() < miss_E), excess_E < 0
        for field in fields(Packed):
            getattr(best, field.name)[better_E] = getattr(packed, field.name)[better_E]
        miss_E = excess_E.abs().where(better_E, miss_E)
        low_E, short_E = doublings_E.where(is_low_E, low_E), excess_E.where(is_low_E, short_E)
        high_E, over_E = high_E.where(is_low_E, doublings_E), over_E.where(is_low_E, excess_E)
    return best
