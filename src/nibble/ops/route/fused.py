"""Training and decoding choose by the same arithmetic, and the choices stay on the GPU."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.schedule import power_of_2
from nibble.ops.linear import unpacked
from nibble.ops.route.reference import Routing

VALUES_A_PROGRAM = 1024


def route(
    x_SD: Tensor,
    weight_ED: Tensor,
    bias_E: Tensor | None,
    routing: Routing,
    given_SK: Tensor | None = None,
    live_S: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if x_SD.requires_grad:
        return _Route.apply(x_SD, weight_ED, bias_E, routing, given_SK)
    return _from_logits(_logits(x_SD, weight_ED), bias_E, routing, given_SK, live_S)


def _logits(x_SD: Tensor, weight_ED: Tensor) -> Tensor:
    if unpacked.suits(x_SD, [weight_ED]):
        return unpacked.multiply(x_SD, [weight_ED], torch.float32)[0]
    if x_SD.is_cuda and x_SD.dtype != torch.float32:
        return torch.mm(x_SD, weight_ED.T, out_dtype=torch.float32)
    return x_SD.float() @ weight_ED.float().T


def _from_logits(
    logits_SE: Tensor, bias_E: Tensor | None, routing: Routing, given_SK: Tensor | None, live_S: Tensor | None
) -> tuple[Tensor, Tensor]:
    if routing.biased and bias_E is not None:  # In place, since backward reads them.
        logits_SE, bias_E = logits_SE.add_(bias_E), None
    return choose(logits_SE, bias_E, live_S, routing, given_SK)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_SD: Tensor,
        weight_ED: Tensor,
        bias_E: Tensor | None,
        routing: Routing,
        given_SK: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        logits_SE = _logits(x_SD, weight_ED)
        chosen_SK, mixing_SK = _from_logits(logits_SE, bias_E, routing, given_SK, None)
        ctx.save_for_backward(logits_SE, chosen_SK, mixing_SK, weight_ED)
        ctx.mark_non_differentiable(chosen_SK)
        ctx.set_materialize_grads(False)
        ctx.routing = routing
        return chosen_SK, mixing_SK

    @staticmethod
    def backward(ctx: Any, _: None, grad_SK: Tensor) -> tuple[Tensor | None, ...]:
        logits_SE, chosen_SK, mixing_SK, weight_ED = ctx.saved_tensors
        grad_SE = logits_gradient(logits_SE, chosen_SK, mixing_SK, grad_SK, ctx.routing, weight_ED.dtype)
        return grad_SE @ weight_ED, None, None, None, None


def choose(
    logits_BE: Tensor,
    bias_E: Tensor | None,
    live_B: Tensor | None,
    shape: Routing,
    given_BK: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A bias is added to the scores, for the choice alone."""
    chosen_BK = logits_BE.new_empty(len(logits_BE), shape.topk, dtype=torch.int32)
    mixing_BK = torch.empty_like(chosen_BK, dtype=torch.float32)
    padded = map(triton.next_power_of_2, (shape.count, shape.topk, shape.groups))
    _choose[(len(logits_BE),)](
        logits_BE,
        bias_E,
        live_B,
        None if given_BK is None else given_BK.contiguous(),
        chosen_BK,
        mixing_BK,
        shape.scaling,
        shape.scoring,
        shape.normalized,
        shape.count,
        shape.topk,
        shape.count // shape.groups,
        shape.groups_chosen,
        *padded,
        num_warps=1,
        **early(logits_BE.device),
    )
    return chosen_BK, mixing_BK


@triton.jit
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    live: tl.tensor,
    given: tl.tensor,
    chosen: tl.tensor,
    mixing: tl.tensor,
    scaling: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS_CHOSEN: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOPK: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    row, expert, place = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_TOPK)
    is_live = True if live is None else tl.load(live + row)
    ratings = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(ratings - tl.max(ratings))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(ratings)
    else:
        scores = tl.sqrt(_softplus(ratings))
    if bias is not None:
        ratings = scores + tl.load(bias + expert, expert < EXPERTS, -float("inf"))
    if given is None and GROUP_SIZE * GROUPS_CHOSEN < EXPERTS:
        ratings = _within_best_groups(ratings, GROUP_SIZE, GROUPS_CHOSEN, PADDED_GROUPS)
    picks, shares = tl.zeros((PADDED_TOPK,), tl.int32), tl.zeros((PADDED_TOPK,), tl.float32)
    # A warp finds the largest of its integers in one instruction, so the floats are compared by their bits.
    bits, score_bits = (
        tl.where(ratings == 0, 0.0, ratings).to(tl.int32, bitcast=True),
        scores.to(tl.int32, bitcast=True),
    )
    ranks = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    for number in tl.static_range(TOPK):
        if given is None:
            best = tl.min(tl.where(ranks == tl.max(ranks), expert, EXPERTS - 1))
        else:
            best = tl.load(given + row * TOPK + number).to(tl.int32)
        picks = tl.where(place == number, best, picks)
        share = tl.sum(tl.where(expert == best, score_bits, 0)).to(tl.float32, bitcast=True)
        shares = tl.where(place == number, share, shares)
        ranks = tl.where(expert == best, -0x7FFFFFFF, ranks)
    if NORMALIZED:
        shares /= tl.sum(shares) + 1e-20
    tl.store(chosen + row * TOPK + place, tl.where(is_live, picks, -1), place < TOPK)
    tl.store(mixing + row * TOPK + place, shares * scaling, place < TOPK)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Adding 1 would lose the digits of a small power, so that takes the logarithm's series."""
    power = tl.exp(-tl.abs(x))
    series = power * (1 - power * (0.5 - power / 3))
    return tl.maximum(x, 0.0) + tl.where(power < 0.01, series, tl.log(1 + power))


@triton.jit
def _within_best_groups(
    ratings: tl.tensor, SIZE: tl.constexpr, CHOSEN: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """The others' ratings become -inf, which those of the padding are already."""
    expert, group = tl.arange(0, ratings.shape[0]), tl.arange(0, PADDED)
    members = tl.where(expert[None, :] // SIZE == group[:, None], ratings[None, :], -float("inf"))
    first = tl.max(members, 1)
    place = tl.min(tl.where(members == first[:, None], expert[None, :], ratings.shape[0]), 1)
    sums = first + tl.max(tl.where(expert[None, :] == place[:, None], -float("inf"), members), 1)
    kept = tl.full(ratings.shape, -float("inf"), tl.float32)
    for _ in tl.static_range(CHOSEN):
        best = tl.min(tl.where(sums == tl.max(sums), group, PADDED))
        kept, sums = (
            tl.where(expert // SIZE == best, ratings, kept),
            tl.where(group == best, -float("inf"), sums),
        )
    return kept


def logits_gradient(
    logits_SE: Tensor,
    chosen_SK: Tensor,
    mixing_SK: Tensor,
    grad_SK: Tensor,
    shape: Routing,
    dtype: torch.dtype,
) -> Tensor:
    """From the gradient of the mixing weights."""
    out_SE, padded = torch.empty_like(logits_SE, dtype=dtype), power_of_2(shape.count)
    tokens = max(VALUES_A_PROGRAM // padded, 1)
    inputs = (logits_SE, chosen_SK, mixing_SK, grad_SK.contiguous())
    constants = (shape.scoring, shape.normalized, shape.count, shape.topk, padded, tokens)
    _logits_gradient[(math.ceil(len(out_SE) / tokens),)](
        *inputs, out_SE, len(out_SE), float(shape.scaling), *constants
    )
    return out_SE


@triton.jit(do_not_specialize=["count"])
def _logits_gradient(
    logits: tl.tensor,
    chosen: tl.tensor,
    mixing: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scaling: tl.tensor,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED)
    place, inside = token * EXPERTS + expert, (token < count) & (expert < EXPERTS)
    weights, grads = tl.zeros((TOKENS, PADDED), tl.float32), tl.zeros((TOKENS, PADDED), tl.float32)
    for number in tl.static_range(TOPK):
        choice = token * TOPK + number
        is_chosen = expert == tl.load(chosen + choice, token < count, -1)
        weight = tl.load(mixing + choice, token < count, 0.0)
        weights += tl.where(is_chosen, weight, 0.0)
        grads += tl.where(is_chosen, weight * tl.load(grad + choice, token < count, 0.0), 0.0)
    # So far it is the gradient of each score's logarithm, were the sum that divides the scores fixed.
    ratings = tl.where(expert < EXPERTS, tl.load(logits + place, inside, 0.0), -float("inf"))
    if NORMALIZED:
        shares = weights / scaling
    else:
        shares = tl.exp(ratings - tl.max(ratings, 1, keep_dims=True))
        shares /= tl.sum(shares, 1, keep_dims=True)
    grads -= shares * tl.sum(grads, 1, keep_dims=True)
    if SCORING == "sigmoid":
        grads *= 1 - tl.sigmoid(ratings)
    elif SCORING == "sqrtsoftplus":
        grads *= 0.5 * tl.sigmoid(ratings) / tl.maximum(_softplus(ratings), 1e-30)
    tl.store(out + place, grads, inside)
