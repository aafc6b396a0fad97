"""An MLP with its LoRAs as one node of autograd, for routed experts, a shared one or a dense layer."""

from typing import Any

import torch
from torch import Tensor

from nibble.ops.experts.activation import activate, through_activation
from nibble.ops.experts.biases import plus_mixed_bias
from nibble.ops.experts.lora import add_expanded, factor_gradients, spread
from nibble.ops.experts.permutation import Permutation, combine, sort
from nibble.ops.experts.reference import Mlp
from nibble.ops.experts.tiles import Rank
from nibble.ops.linear import frozen
from nibble.ops.linear.projection import Projection

EVERY_TOKEN = Permutation()


def experts(
    mlp: Mlp, x_ND: Tensor, chosen_NK: Tensor | None, mixing_NK: Tensor | None, is_read: bool = True
) -> Tensor:
    order = EVERY_TOKEN if chosen_NK is None else sort(chosen_NK, mlp.held)
    first, second = (*_inputs(mlp), None)[:2]
    loras = [None if projection is None else projection.lora for projection in (first, second, mlp.down)]
    factors = [factor for lora in loras for factor in ((lora.a, lora.b) if lora else (None, None))]
    ranks = (Rank.of(lora) for lora in loras if lora)
    y_ND = _GatedMlp.apply(mlp, order, next(ranks, Rank()), is_read, x_ND.contiguous(), mixing_NK, *factors)
    return plus_mixed_bias(y_ND, mlp.biases.down, chosen_NK, mixing_NK, mlp.held)


def published(mlp: Mlp, x_ND: Tensor, chosen_NK: Tensor | None, mixing_NK: Tensor | None) -> Tensor:
    """For prefill: the same kernels, with the LoRA that was last published."""
    order = EVERY_TOKEN if chosen_NK is None else sort(chosen_NK, mlp.held)
    first, second = (*_inputs(mlp), None)[:2]
    loras = [None if projection is None else projection.published for projection in (first, second, mlp.down)]
    factors = [factor for lora in loras for factor in ((lora.a, lora.b) if lora else (None, None))]
    rank = next((Rank(lora.b.shape[-1], lora.scale) for lora in loras if lora), Rank())
    inner_PF, down_narrow = _inner(mlp, order, rank, x_ND.contiguous(), mixing_NK, factors)[:2]
    y_ND = combine(_down(mlp, order, rank, inner_PF, down_narrow, factors[5]), order)
    return plus_mixed_bias(y_ND, mlp.biases.down, chosen_NK, mixing_NK, mlp.held)


def _inner(
    mlp: Mlp, order: Permutation, rank: Rank, x_ND: Tensor, mixing_NK: Tensor | None, factors: frozen.Pair
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, frozen.Pair]:
    """Down's input and narrow rows; then gate, up and their narrow rows."""
    gate_a, gate_b, up_a, up_b, down_a, _ = factors
    x_PD, narrow = spread(x_ND, order, (gate_a, up_a), True, rank)
    products, due = frozen.outputs(_inputs(mlp), x_PD, order.ends_E, narrow, (gate_b, up_b))
    gate_PF, up_PF = products[0], None if mlp.gate is None else products[1]
    del x_PD
    inner_PF, down_narrow = activate(
        gate_PF, up_PF, due, (gate_b, up_b, down_a), mixing_NK, order, rank, mlp.activation, mlp.biases[:2]
    )
    return inner_PF, down_narrow, gate_PF, up_PF, narrow


def _down(
    mlp: Mlp, order: Permutation, rank: Rank, inner_PF: Tensor, narrow: Tensor | None, b: Tensor | None
) -> Tensor:
    [y_PD], due = frozen.outputs([mlp.down], inner_PF, order.ends_E, (narrow, None), (b, None))
    return add_expanded(y_PD, order, due, (b, None), False, rank)


def _inputs(mlp: Mlp) -> tuple[Projection, ...]:
    """Where there is no gate, up takes its place in all that follows, and leaves its own empty."""
    return (mlp.up,) if mlp.gate is None else (mlp.gate, mlp.up)


class _GatedMlp(torch.autograd.Function):
    """It keeps the tokens, gate, up and the LoRAs' narrow rows, and never a hidden state for each row."""

    @staticmethod
    def forward(
        ctx: Any,
        mlp: Mlp,
        order: Permutation,
        rank: Rank,
        is_read: bool,
        x_ND: Tensor,
        mixing_NK: Tensor | None,
        *factors: Tensor | None,
    ) -> Tensor:
        inner_PF, down_narrow, gate_PF, up_PF, narrow = _inner(mlp, order, rank, x_ND, mixing_NK, factors)
        kept_ND = None if factors[0] is None and factors[2] is None else x_ND
        ctx.save_for_backward(kept_ND, mixing_NK, gate_PF, up_PF, *narrow, down_narrow, *order, *factors)
        ctx.mlp, ctx.rank = mlp, rank
        if not is_read:
            return torch.empty_like(x_ND)
        y_PD = _down(mlp, order, rank, inner_PF, down_narrow, factors[5])
        del inner_PF
        return combine(y_PD, order)

    @staticmethod
    def backward(ctx: Any, grad_ND: Tensor) -> tuple[Tensor | None, ...]:
        x_ND, mixing_NK, gate_PF, up_PF, gate_narrow, up_narrow, down_narrow, *rest = ctx.saved_tensors
        order, (gate_a, gate_b, up_a, up_b, down_a, down_b) = Permutation(*rest[:3]), rest[3:]
        mlp, rank, ends_E, grad_ND = ctx.mlp, ctx.rank, order.ends_E, grad_ND.contiguous()

        grad_PD, (down_grad, _) = spread(grad_ND, order, (down_b, None), False, rank)
        grad_PF = frozen.input_gradient(mlp.down, grad_PD, ends_E)
        del grad_PD
        inner_PF, grads_2PF, narrow_grads, mixing_grad = through_activation(
            gate_PF, up_PF, grad_PF, down_grad, (gate_b, up_b, down_a), mixing_NK, order, rank, mlp.activation
        )
        del grad_PF
        gate_grad, up_grad = grads_2PF[0], grads_2PF[-1]
        gate_a_grad, up_a_grad = factor_gradients(
            (gate_a, up_a), True, x_ND, narrow_grads, order, gathers=True
        )
        factor_grads = (
            gate_a_grad,
            *factor_gradients([gate_b], False, gate_grad, [gate_narrow], order),
            up_a_grad,
            *factor_gradients([up_b], False, up_grad, [up_narrow], order),
            *factor_gradients([down_a], True, inner_PF, [down_grad], order),
            *factor_gradients([down_b], False, grad_ND, [down_narrow], order, gathers=True),
        )
        del inner_PF
        x_grad = None
        if ctx.needs_input_grad[4]:
            terms, due = frozen.input_gradients(_inputs(mlp), grads_2PF, ends_E, narrow_grads, (gate_a, up_a))
            for rows_PD in terms:
                if x_grad is None:
                    add_expanded(rows_PD, order, due, (gate_a, up_a), True, rank)
                x_grad = combine(rows_PD, order, x_grad)
                del rows_PD  # So that only one term at a time has a hidden state for each row.
        return None, None, None, None, x_grad, mixing_grad, *factor_grads
