"""The gated norm in plain torch."""

from torch import Tensor
from torch.nn import functional

from nibble.ops.add_norm.reference import Norm


def gated_norm(x_THV: Tensor, gates_TX: Tensor, norm: Norm, is_sigmoid: bool) -> Tensor:
    """The gates pass through a sigmoid, or else SiLU."""
    return norm(x_THV).flatten(1) * (gates_TX.sigmoid() if is_sigmoid else functional.silu(gates_TX))
