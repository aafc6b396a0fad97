"""The gated norm in one pass each way. Backward keeps only the inputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.schedule import power_of_2
from nibble.ops.add_norm.reference import Norm

VALUES_A_PROGRAM = 2048


def gated_norm(x_THV: Tensor, gates_TX: Tensor, norm: Norm, is_sigmoid: bool) -> Tensor:
    return _GatedNorm.apply(x_THV.contiguous(), gates_TX.contiguous(), norm.gains, norm.eps, is_sigmoid)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_THV: Tensor, gates_TX: Tensor, gains_V: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(x_THV, gates_TX, gains_V)
        ctx.options, out_TX = options, torch.empty_like(gates_TX)
        _launch(x_THV, gates_TX, gains_V, None, out_TX, None, *options)
        return out_TX

    @staticmethod
    def backward(ctx: Any, grad_TX: Tensor) -> tuple[Tensor | None, ...]:
        x_THV, gates_TX, gains_V = ctx.saved_tensors
        found = torch.empty_like(x_THV), torch.empty_like(gates_TX)
        _launch(x_THV, gates_TX, gains_V, grad_TX.contiguous(), *found, *ctx.options)
        return *found, None, None, None


def _launch(x_THV: Tensor, *arguments: Any) -> None:
    tokens, heads, width = x_THV.shape
    rows = max(VALUES_A_PROGRAM // power_of_2(width), 1)
    _gated_norm[(-(-tokens * heads // rows),)](
        x_THV, *arguments, tokens * heads, width, power_of_2(width), rows
    )


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    x: tl.tensor,
    gates: tl.tensor,
    gains: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    grad_gates: tl.tensor,
    eps: tl.tensor,
    IS_SIGMOID: tl.constexpr,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `grad` it goes backward, and `out` gets the gradient of x."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)
    place, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    factors = tl.load(gains + column, column < WIDTH, 0.0).to(tl.float32)
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + place, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    unit, sigmoid = values * inverse, tl.sigmoid(gate)
    opening = sigmoid if IS_SIGMOID else gate * sigmoid
    if grad is None:
        tl.store(out + place, unit * factors * opening, inside)
    else:
        given = tl.load(grad + place, inside, 0.0).to(tl.float32) * factors
        slope = opening * (1 - sigmoid) + (0 if IS_SIGMOID else sigmoid)
        tl.store(grad_gates + place, given * unit * slope, inside)
        given *= opening
        along = tl.sum(given * unit, 1, keep_dims=True) / WIDTH
        tl.store(out + place, inverse * (given - unit * along), inside)
