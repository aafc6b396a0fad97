"""A frozen weight's two products, outside autograd. Each gives a new tensor."""

from torch import Tensor

from nibble.model.projection import Projection
from nibble.nvfp4.grouped import multiply_groups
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
