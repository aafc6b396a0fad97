"""A LoRA, as the products take it."""

from typing import NamedTuple

from torch import Tensor


class Factors(NamedTuple):
    """Either factor is a matrix, a stack of one that all experts share, or one for each."""

    a: Tensor
    b: Tensor
    scale: float
