"""A frozen weight's two products, outside autograd. Each gives a new tensor."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from nibble.model.projection import Projection
from nibble.nvfp4.grouped import multiply_groups
from nibble.nvfp4.kernels.dispatch import multiply_twins
from nibble.nvfp4.layers import PackedLayer


def output(projection: Projection, x: Tensor, ends: Tensor | None = None) -> Tensor:
    if isinstance(base := projection.base, PackedLayer):
        return base.output(x, ends)
    weight = base.dequantize(x.dtype)  # type: ignore[operator]
    return x @ weight.T if ends is None else multiply_groups(x, weight, ends, transpose=True)


def input_gradient(projection: Projection, grad: Tensor, ends: Tensor | None = None) -> Tensor:
    if isinstance(base := projection.base, PackedLayer):
        return base.input_gradient(grad, ends)
    weight = base.dequantize(grad.dtype)  # type: ignore[operator]
    return grad @ weight if ends is None else multiply_groups(grad, weight, ends, transpose=False)


def outputs(twins: Sequence[Projection], x: Tensor, ends: Tensor | None) -> Sequence[Tensor]:
    """Of two projections of one shape."""
    both = _at_once(twins, x, ends, transpose=True)
    return [output(projection, x, ends) for projection in twins] if both is None else both.unbind()


def input_gradients(twins: Sequence[Projection], grads_2PF: Tensor, ends: Tensor | None) -> Iterator[Tensor]:
    """Their sum, or else its terms one at a time."""
    if (total := _at_once(twins, grads_2PF, ends, transpose=False)) is not None:
        yield total
        return
    for projection, grad in zip(twins, grads_2PF, strict=True):
        yield input_gradient(projection, grad, ends)


def _at_once(twins: Sequence[Projection], x: Tensor, ends: Tensor | None, transpose: bool) -> Tensor | None:
    first, second = (projection.packed for projection in twins)
    # With two layouts, backward must read the second.
    if not (first and second and (transpose or twins[0].base.columnwise is None)):
        return None
    return multiply_twins(x, first, second, ends, transpose)
