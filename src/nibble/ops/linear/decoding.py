"""Few rows on a GPU, with the published LoRA. What no kernel suits takes training's products."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from nibble.nvfp4.kernels import few_rows
from nibble.ops.linear import unpacked
from nibble.ops.linear.projection import DenseLayer, Projection
from nibble.ops.streams import together

MOST_ROWS_TO_FUSE = 64  # An expert, on average. Beyond that, kernels with larger tiles win.


def linear(projection: Projection, x: Tensor) -> Tensor:
    if can_fuse([projection], x, len(x)):
        return fused([projection], x, len(x))
    if found := _at_once([projection], x):
        return found[0]
    if projection.merged is not None or (lora := projection.published) is None:
        return projection.as_published(x)
    return projection.base(x).addmm_(x @ lora.a.T, lora.b.T, alpha=lora.scale)


def linears(projections: Sequence[Projection], x: Tensor) -> list[Tensor]:
    whole = projections[0].stack
    if (
        whole is not None
        and len(x) > unpacked.FEW_ROWS
        and whole.dtype == x.dtype
        and not any(p.lora for p in projections)
    ):
        return list((x @ whole.T).split([len(p.unpacked(x.dtype)) for p in projections], 1))
    return _at_once(projections, x) or together(*(partial(linear, each, x) for each in projections))


def _at_once(projections: Sequence[Projection], x: Tensor) -> list[Tensor] | None:
    """Each one's product, if one launch can give them: that takes unpacked weights."""
    weights = [p.base.weight for p in projections if isinstance(p.base, DenseLayer)]
    suits = len(weights) == len(projections) and unpacked.suits(x, weights)
    return unpacked.multiply(x, weights, loras=[p.published for p in projections]) if suits else None


def can_fuse(projections: Sequence[Projection], x: Tensor, rows_an_expert: float) -> bool:
    return rows_an_expert <= MOST_ROWS_TO_FUSE and all(
        p.packed and few_rows.suits(x, p.packed, p.published.b.shape[-1] if p.published else 0)
        for p in projections
    )


def fused(
    projections: Sequence[Projection],
    x: Tensor,
    rows_an_expert: float,
    ends: Tensor | None = None,
    order: Tensor | None = None,
    gather: int = 0,
    activation: Sequence[float] = few_rows.SWIGLU,
    biases: Sequence[Tensor | None] = (),
    down: few_rows.Down | None = None,
) -> Tensor:
    """One projection, or a gate and an up projection with their activation; see `few_rows.multiply`."""
    weights, loras = [packed for p in projections if (packed := p.packed)], [p.published for p in projections]
    tiling = few_rows.choose(rows_an_expert, weights[0])
    return few_rows.multiply(
        x.contiguous(), weights, ends, tiling, loras, order, gather, activation, biases, down
    )
