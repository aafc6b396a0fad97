"""Tries each form of the Hopper kernel against the reference, before its first use.

Gluon changes between releases, and a miscompiled kernel gives wrong values with no error. A trial takes the
model's own weights and the form that is about to run, so it compiles nothing that the run would not.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from nibble.nvfp4.format import Packed, dequantize_reference
from nibble.nvfp4.kernels.ahead import is_rehearsing
from nibble.nvfp4.kernels.tilings import Tiling
from nibble.system.progress import notice

MOST_ROWS = 2048  # Of a single matrix, which may be a head. The kernel is the same for any number.
VALUES_AT_A_TIME = 2**20
TOLERANCE = 2**-6  # Of a value's size plus the mean size. Rounding to bf16 costs an eighth of that.

faults: dict[torch.device, str] = {}
"""Why the kernel is off on a GPU."""


class Form(NamedTuple):
    """With the number of weights and of their experts, all that a compiled kernel depends on."""

    transpose: bool
    tiling: Tiling
    reorder: bool
    rank: int
    """Of the updates, or 0."""


_passed: set[object] = set()


def passes(form: Form, weights: Sequence[Packed]) -> bool:
    """After one failure, no form runs on that GPU."""
    device = weights[0].codes.device
    if (key := (device, form, len(weights), weights[0].tensor_scale.shape)) in _passed or is_rehearsing():
        return True
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # A graph cannot wait for the verdict. The engine's run before each capture has it.
    try:
        if _agrees(form, weights):
            _passed.add(key)
            return True
        fault = "disagrees with the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler raises all kinds.
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        words = str(error).strip().rpartition("\n")[2].strip()
        fault = f"fails with {type(error).__name__}: {words:.120}"
    faults[device] = f"under Triton {triton.__version__}, the Hopper kernel {fault}"
    notice(f"Warning: {faults[device]}. Slower kernels run in its place.")
    return False


def launch(
    form: Form,
    x: Tensor,
    weights: Sequence[Packed],
    ends: Tensor | None,
    updates: Sequence[tuple[Tensor, Tensor]],
) -> Tensor:
    from nibble.nvfp4.kernels import hopper

    packed, twin, *_ = *weights, None
    return hopper.multiply(x, packed, ends, form.transpose, form.tiling, form.reorder, twin, updates)


@torch.no_grad()
def _agrees(form: Form, weights: Sequence[Packed]) -> bool:
    """The first, the middle and the last expert get rows that meet each size of tile."""
    device, experts, tile = weights[0].codes.device, weights[0].tensor_scale.numel(), form.tiling.tokens
    counts, ends = [0] * experts, None
    counts[experts // 2], counts[-1], counts[0] = tile // 4 - 1, tile // 2 - 1, tile + 1
    if weights[0].codes.ndim == 2:
        weights = [Packed(w.codes[:MOST_ROWS], w.block_scales[:MOST_ROWS], w.tensor_scale) for w in weights]
    else:
        ends = torch.tensor([*accumulate(counts)], dtype=torch.int32, device=device)
    columns, width = weights[0].shape[-2:][:: 1 if form.transpose else -1]
    generator, tokens = torch.Generator(device).manual_seed(0), sum(counts)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).bfloat16()

    xs = (
        [normal(tokens, width)] * len(weights) if form.transpose else [normal(tokens, width) for _ in weights]
    )
    expected, updates = (
        [_reference(x, w, counts, form.transpose) for x, w in zip(xs, weights, strict=True)],
        [],
    )
    for total in expected if form.rank else ():
        narrow = normal(tokens, form.rank)
        factor = (normal(form.rank, columns) * (total.abs().mean() / form.rank**0.5)).bfloat16().float()
        total += narrow.float() @ factor
        updates.append((narrow, factor.T.contiguous() if form.transpose else factor))
    found = launch(form, xs[0] if form.transpose else torch.cat(xs), weights, ends, updates)
    wanted = torch.cat(expected) if form.transpose else torch.stack(expected).sum(0)
    sizes = wanted.abs()
    return bool(((found - wanted).abs() <= TOLERANCE * (sizes + sizes.mean(1, keepdim=True))).all())


def _reference(x: Tensor, packed: Packed, counts: list[int], transpose: bool) -> Tensor:
    """In fp32, with a band of one expert unpacked at a time."""
    height, width = packed.shape[-2:]
    y, step = (
        x.new_zeros(len(x), height if transpose else width, dtype=torch.float32),
        VALUES_AT_A_TIME // width,
    )
    for expert, (rows, result) in enumerate(zip(x.float().split(counts), y.split(counts), strict=True)):
        which = (expert,) if packed.codes.ndim == 3 else ()
        for start in range(0, height if len(rows) else 0, step):
            band = slice(start, start + step)
            part = Packed(
                packed.codes[*which, band], packed.block_scales[*which, band], packed.tensor_scale[which]
            )
            weight = dequantize_reference(part, torch.float32)
            if transpose:
                result[:, band] = rows @ weight.T
            else:
                result += rows[:, band] @ weight
    return y
