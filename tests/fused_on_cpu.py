"""Lets the fused step run on a CPU under Triton's interpreter."""

import numpy as np
import torch


def listed(visits, pieces, blocks):
    """[full or partial, own block, other block]."""
    found = torch.zeros(2, blocks, blocks, dtype=torch.bool)
    for block, start, fulls, count, _ in visits[: 5 * pieces].view(-1, 5).tolist():
        found[0, block, visits[start : start + fulls]] = True
        found[1, block, visits[start + fulls : start + count]] = True
    return found


def pairs_met(mask, chosen):
    """As the kernels read a mask: listed blocks only, and full ones with no test."""
    from nibble.ops.attend.sizes import BLOCK

    key = torch.arange(len(mask.ends_T))
    query, blocks = key[:, None], key // BLOCK["cpu"]
    full, partial = both = listed(mask.visits.of_queries, count := int(blocks[-1]) + 1, count)
    assert (
        listed(mask.visits.of_keys, mask.visits.pieces, count).mT.equal(both) and not (partial & full).any()
    )
    seen = (key <= query) & (query < mask.ends_T)
    if mask.earliest_T is not None:
        seen &= mask.depths_T >= mask.earliest_T[:, None]
    if chosen is not None:
        seen = (chosen[:, key // 8] >> key % 8) % 2 == 1
    return full[blocks][:, blocks] | (partial[blocks][:, blocks] & seen)


def attend(q, k, v, mask, chosen, scale, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = (q.transpose(0, 1) @ k.mT * scale).where(pairs_met(mask, chosen), -torch.inf)
    sinks = torch.full((len(k),), -1e30) if sinks is None else sinks
    scores = torch.cat((scores, sinks.to(scores).view(-1, 1, 1).expand(-1, len(q), 1)), 2)
    return (scores.softmax(2)[..., :-1] @ v).transpose(0, 1)


def convert_to_nearest(values, given, wanted, rounding):
    """As a GPU converts. The interpreter cuts off the digits that bf16 lacks."""
    if wanted.is_bf16():
        return torch.tensor(np.array(values, np.float32)).bfloat16().view(torch.uint16).numpy()
    assert given.is_bf16() and wanted.is_fp32()
    return np.array(values).view(np.uint16).astype(np.uint32) << 16


def stand_in(patch):
    """Leaves attention and the frozen products to torch. The interpreter is slow, and they have tests."""
    from nibble.nvfp4 import grouped
    from nibble.ops.attend import fused

    patch.setattr("triton.runtime.interpreter._convert_float", convert_to_nearest)
    patch.setattr(fused, "attend", attend)
    patch.setattr(grouped, "runs_triton", lambda _: False)
