"""Activation checkpointing: a block keeps only its input for backward, and is then recomputed.

torch's own `checkpoint` builds a graph in both passes and hooks every saved tensor, which slows the host.
Its other, reentrant form does not serve `torch.autograd.grad`, and loses the gradients after a frozen input.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nibble.model.block import Block
from nibble.model.contexts.interface import Context
from nibble.model.layers.residual import Stream
from nibble.system.pinned import parked


class Savings(NamedTuple):
    """How a micro-batch trades time for memory."""

    layers: int = 0
    """So many of the first layers are recomputed."""
    tile: int = 0
    """See `Context.tile`."""
    on_host: int = 0
    """So many of the recomputed layers keep their input in host memory."""


def recomputed(block: Block, stream: Stream, context: Context, on_host: bool = False) -> Stream:
    stream = stream.settled()  # So that one tensor is kept.
    factors = [factor for each in block.projections if (lora := each.lora) for factor in (lora.a, lora.b)]
    given = list(context.carried.values())
    back = partial(Tensor.to, device=stream.x.device, non_blocking=True)
    with saved_tensors_hooks(parked, back) if on_host else nullcontext():
        x_SD, added_SD, *left = _Recomputed.apply(block, context, stream.scale, stream.x, *given, *factors)
    context.carried.update(zip(list(context.carried)[len(given) :], left, strict=True))
    return stream._replace(x=x_SD, added=added_SD)


class _Recomputed(torch.autograd.Function):
    """After the stream come the context's carried tensors: those that a block is given, or that it leaves."""

    @staticmethod
    def forward(
        ctx: Any, block: Block, context: Context, scale: float, x_SD: Tensor, *others: Tensor
    ) -> tuple[Tensor | None, ...]:
        names = list(context.carried)
        ctx.save_for_backward(x_SD, *others[: len(names)])
        ctx.inputs = block, context, scale, names, others[len(names) :]
        stream = block(Stream(x_SD.detach(), None, scale), context)
        return *stream[:2], *list(context.carried.values())[len(names) :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (block, context, scale, names, factors), are_tracked = ctx.inputs, ctx.needs_input_grad[3:]
        inputs = [x.detach().requires_grad_(are_tracked[n]) for n, x in enumerate(ctx.saved_tensors)]
        before, context.carried = context.carried, dict(zip(names, inputs[1:], strict=True))
        context.is_recomputing = True
        try:
            with torch.enable_grad():
                stream = block(Stream(inputs[0], None, scale), context)
            outputs = *stream[:2], *list(context.carried.values())[len(names) :]
        finally:
            context.is_recomputing, context.carried = False, before
        results, grads = zip(
            *((y, grad) for y, grad in zip(outputs, grads, strict=True) if y is not None and y.requires_grad),
            strict=True,
        )
        wanted = [x for x in (*inputs, *factors) if x.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, grads, allow_unused=bool(names)))
        return None, None, None, *(next(found) if x.requires_grad else None for x in (*inputs, *factors))
