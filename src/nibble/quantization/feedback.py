"""Rounding with error feedback (GPTQ): the columns still to come make up for those already rounded.

A row's error e costs e H eᵀ, where H is the second moment of the inputs. With H = TᵀT and T lower triangular,
that is a sum of squares whose k-th term has only columns up to k. Column k is rounded to make it least.
That is greedy, so each block is then rounded again, knowing the errors of all the others.

Shapes: E matrices at a time, each of O rows and I columns; a block has B columns and C candidate scales.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nibble.nvfp4 import BLOCK, Packed
from nibble.nvfp4.format import encode
from nibble.quantization.grid import candidates, snap

SPAN = 8 * BLOCK  # Columns that take the earlier ones' errors in one product.
REVISITS = 2  # Together they take 4 to 5% off a Granite layer's error on unseen text. A third takes 0.6%.


class Metric(NamedTuple):
    order_EI: Tensor
    """The columns, most important first. Blocks stay whole, so the stored layout does not change."""
    factor_EII: Tensor
    """T, for the columns in that order."""

    @staticmethod
    def of(moments_EII: Tensor) -> "Metric":
        power_ENB = moments_EII.diagonal(dim1=1, dim2=2).unflatten(1, (-1, BLOCK))
        blocks_EN = power_ENB.amax(2).argsort(dim=1, descending=True, stable=True)
        within_ENB = power_ENB.argsort(dim=2, descending=True, stable=True)
        order_EI = (
            within_ENB.take_along_dim(blocks_EN[..., None], 1) + BLOCK * blocks_EN[..., None]
        ).flatten(1)
        backwards_EI = order_EI.flip(1)
        reversed_EII = _reorder(_reorder(moments_EII, backwards_EI).mT.contiguous(), backwards_EI)
        return Metric(order_EI, _factor_of_reversed(reversed_EII))


def round_with_feedback(
    weight_EOI: Tensor,
    metric: Metric,
    tensor_scale_E: Tensor,
    own_scales_EON: Tensor | None = None,
    nudge_EOI: Tensor | None = None,
) -> Packed:
    """`own_scales_EON` is one more candidate for each block, which wins a tie.

    Each value is rounded as if `nudge_EOI` were added to it. The error that is fed back is the true one.
    No block is then revisited, since that would take the nudges back.
    """
    order_EI, factor_EII = metric
    blocks_EN = order_EI[:, ::BLOCK] // BLOCK
    # Each column turns from the weights into their error once it is rounded.
    work_EIO = _reorder(weight_EOI.mT.contiguous(), order_EI).div_(tensor_scale_E[:, None, None])
    own_ENO = None if own_scales_EON is None else _reorder(own_scales_EON.mT.contiguous(), blocks_EN)
    nudge_EIO = None
    if nudge_EOI is not None:
        nudge_EIO = _reorder(nudge_EOI.mT.contiguous(), order_EI).div_(tensor_scale_E[:, None, None])
    units_EIO, scales = torch.empty_like(work_EIO), []
    for start in range(0, work_EIO.shape[1], BLOCK):
        block = slice(start, start + BLOCK)
        if not (offset := start % SPAN):
            far_ESO = factor_EII[:, start : start + SPAN, :start] @ work_EIO[:, :start]
        near, local_EBB = slice(start - offset, start), factor_EII[:, block, block]
        owed_EBO = far_ESO[:, offset : offset + BLOCK].baddbmm(factor_EII[:, block, near], work_EIO[:, near])
        identity = torch.eye(BLOCK, device=local_EBB.device)
        inverse_EBB = torch.linalg.solve_triangular(local_EBB, identity, upper=False)
        target_EBO = work_EIO[:, block].baddbmm(inverse_EBB, owed_EBO)
        if nudge_EIO is not None:  # So shaped, it reaches each column's own term of the cost and no other.
            target_EBO += inverse_EBB @ (
                nudge_EIO[:, block] * local_EBB.diagonal(dim1=1, dim2=2).unsqueeze(2)
            )
        scales_ECO = candidates(target_EBO.abs().amax(1))
        if own_ENO is not None:
            scales_ECO = torch.cat((own_ENO[:, start // BLOCK, None], scales_ECO), 1)
        units_EIO[:, block], scale_E1O = _round_block(target_EBO, local_EBB, scales_ECO)
        work_EIO[:, block].addcmul_(units_EIO[:, block], scale_E1O, value=-1)
        scales.append(scale_E1O)
    scales_ENO = torch.cat(scales, 1)
    if nudge_EOI is None:
        _revisit(units_EIO, scales_ENO, work_EIO, factor_EII.mT @ factor_EII)
    scales_ENO = _reorder(scales_ENO, blocks_EN.argsort(1))
    return encode(_reorder(units_EIO, order_EI.argsort(1)).mT, scales_ENO.mT, tensor_scale_E)


def _revisit(units_EIO: Tensor, scales_ENO: Tensor, errors_EIO: Tensor, moments_EII: Tensor) -> None:
    """In place. A row takes a block's new codes and scale only if they cost it less."""
    by_block = moments_EII.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK))
    own_NEBB = by_block.diagonal(dim1=1, dim2=3).movedim(3, 0)
    factors_NEBB, inverses_NEBB = _factor_of_reversed(own_NEBB.flip(-2, -1)), torch.linalg.inv(own_NEBB)
    for number in [*range(len(own_NEBB))] * REVISITS:
        block, local_EBB = slice(number * BLOCK, (number + 1) * BLOCK), factors_NEBB[number]
        held_EBO, scale_E1O = units_EIO[:, block], scales_ENO[:, number, None]
        old_EBO = held_EBO * scale_E1O
        target_EBO = old_EBO.baddbmm(inverses_NEBB[number], moments_EII[:, block] @ errors_EIO)
        scales_ECO = torch.cat((scale_E1O, candidates(target_EBO.abs().amax(1))), 1)
        found_EBO, found_E1O = _round_block(target_EBO, local_EBB, scales_ECO)
        new_E1O, old_E1O = (
            (local_EBB @ (target_EBO - values)).square_().sum(1, keepdim=True)
            for values in (found_EBO * found_E1O, old_EBO)
        )
        held_EBO.copy_(found_EBO.where(better_E1O := new_E1O < old_E1O, held_EBO))
        scale_E1O.copy_(found_E1O.where(better_E1O, scale_E1O))
        errors_EIO[:, block] += old_EBO - held_EBO * scale_E1O


def _round_block(target_EBO: Tensor, local_EBB: Tensor, scales_ECO: Tensor) -> tuple[Tensor, Tensor]:
    """Plays the block through under every scale at once, and keeps for each row the one that costs least."""
    pull_EBB = local_EBB / local_EBB.diagonal(dim1=1, dim2=2).unsqueeze(2)
    errors_EBCO = target_EBO.unsqueeze(2) / scales_ECO.unsqueeze(1)  # Until its turn, a column's value.
    errors_EBX, costs_E1X = errors_EBCO.flatten(2), torch.zeros_like(scales_ECO).flatten(1).unsqueeze(1)
    for column, weight_E11 in enumerate(local_EBB.diagonal(dim1=1, dim2=2)[..., None, None].unbind(1)):
        wanted_E1X = pull_EBB[:, column, None, : column + 1] @ errors_EBX[:, : column + 1]
        rounded_E1X = snap(wanted_E1X)
        errors_EBX[:, column, None].sub_(rounded_E1X)
        left_E1X = wanted_E1X.sub_(rounded_E1X).mul_(weight_E11)
        costs_E1X.addcmul_(left_E1X, left_E1X)
    best_E1O = costs_E1X.view_as(scales_ECO).mul_(scales_ECO.square()).min(1, keepdim=True).indices
    scale_E1O = scales_ECO.gather(1, best_E1O)
    errors_EBO = errors_EBCO.gather(2, best_E1O.unsqueeze(1).expand(-1, BLOCK, -1, -1)).squeeze(2)
    return snap(target_EBO / scale_E1O - errors_EBO), scale_E1O


def _factor_of_reversed(moments: Tensor) -> Tensor:
    """Cholesky gives L Lᵀ. Of the columns in reverse, that is Tᵀ T in reverse."""
    return torch.linalg.cholesky(moments).mT.flip(-2, -1).contiguous()


def _reorder(x_EIX: Tensor, order_EI: Tensor) -> Tensor:
    count, length = order_EI.shape
    rows = order_EI + length * torch.arange(count, device=order_EI.device).unsqueeze(1)
    return x_EIX.flatten(0, 1).index_select(0, rows.flatten()).view(x_EIX.shape)
