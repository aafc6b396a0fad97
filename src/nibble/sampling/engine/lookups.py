"""What a step's rows look up on the host. It is sent before the step, to where a graph reads it."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from nibble.model.contexts.lookup import BEFORE_THE_START, Lookup
from nibble.sampling.engine.scheduler import Batch


def look_up(batch: Batch, sampled_S: Tensor, buffers: Mapping[Lookup, Tensor]) -> None:
    """It waits for the step before, whose tokens `sampled_S` holds, if it needs one of them."""
    if not batch.rows:
        return
    reach, rows = max(lookup.reach for lookup in buffers), []
    sampled = sampled_S.tolist() if any(decode.token < 0 for decode in batch.decodes) else []
    runs = [
        (d.batch_slot, d.position, [d.token if d.token >= 0 else int(sampled[-1 - d.token])])
        for d in batch.decodes
    ]
    for batch_slot, start, own in runs + [
        (prefill.batch_slot, prefill.start, prefill.tokens) for prefill in batch.prefills
    ]:
        before = batch.tokens[batch_slot][max(start + 1 - reach, 0) : start]
        tokens = [BEFORE_THE_START] * (reach - 1 - len(before)) + before + own
        rows += [tokens[first : first + reach] for first in range(len(own))]
    latest_BN = np.array(rows)[:, ::-1]
    for lookup, buffer_BX in buffers.items():
        buffer_BX[: len(rows)].copy_(lookup(latest_BN[:, : lookup.reach]))
