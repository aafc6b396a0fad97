"""One pass over a step's logits, which is all that drawing a token needs of most of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

VALUES_A_PROGRAM = 4096


def summarize(logits_BNR: Tensor, temperature_B: Tensor) -> tuple[Tensor, Tensor]:
    rows, runs, run = logits_BNR.shape
    peaks_BN, masses_BN = (logits_BNR.new_empty(rows, runs, dtype=torch.float32) for _ in range(2))
    block = VALUES_A_PROGRAM // run
    _summarize[(triton.cdiv(runs, block), rows)](
        logits_BNR.contiguous(), temperature_B, peaks_BN, masses_BN, runs, run, block
    )
    return peaks_BN, masses_BN


@triton.jit
def _summarize(
    logits: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    run, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    place, exists = row * RUNS + run, run < RUNS
    values = tl.load(logits + place[:, None] * RUN + tl.arange(0, RUN), exists[:, None], 0.0).to(tl.float32)
    peak = tl.max(values, 1)
    tl.store(peaks + place, peak, exists)
    tl.store(
        masses + place, tl.sum(tl.exp((values - peak[:, None]) / tl.load(temperatures + row)), 1), exists
    )
