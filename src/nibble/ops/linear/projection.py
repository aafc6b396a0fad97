"""A frozen linear map, packed or dense, for one matrix or a stack of experts, with its LoRA."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nibble.nvfp4 import Packed
from nibble.nvfp4.factors import Factors
from nibble.nvfp4.layers import PackedLayer
from nibble.ops.linear.products import multiply


class DenseLayer(nn.Module):
    """An unpacked weight, with the interface of a packed layer."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        if self.weight.dtype == x.dtype:
            return multiply(x, self.weight, ends)
        return _WidenedProduct.apply(x, self.weight, ends)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)


class _WidenedProduct(torch.autograd.Function):
    """A frozen bf16 weight times fp32 rows. Backward widens it again, so no fp32 copy stays."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, ends)
        return multiply(x, weight.to(x.dtype), ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight, ends = ctx.saved_tensors
        return multiply(grad, weight.to(grad.dtype).mT, ends), None, None


class Lora(nn.Module):
    """The parameters are the fp32 master weights, and each use rounds them to `dtype`.

    Training reads no second copy, so a warm start cannot leave the optimizer with a stale one.
    """

    def __init__(
        self,
        a: nn.Parameter,
        b: nn.Parameter,
        scale: float,
        dtype: torch.dtype,
        dropout: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.a, self.b, self.scale, self.dtype, self.dropout = a, b, scale, dtype, dropout
        self.published: Factors | None = None
        """What decoding reads: the factors as they were at the last `publish`."""

    @property
    def masters(self) -> tuple[nn.Parameter, nn.Parameter]:
        """A and B, unless those only stand in for weights in host memory."""
        return self.a, self.b

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.a.to(self.dtype).to(dtype), self.b.to(self.dtype).to(dtype)

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        x = self.dropout(x) if self.dropout else x
        return _low_rank(x, Factors(*self.factors(x.dtype), self.scale), ends)

    @torch.no_grad()
    def publish(self, dtype: torch.dtype) -> None:
        """Always into the same memory, which captured graphs point to."""
        a, b = (self._publish(side, x, dtype) for side, x in zip("ab", self.masters, strict=True))
        self.published = self.published or Factors(a, b, self.scale)

    def _publish(self, side: str, master: Tensor, dtype: torch.dtype) -> Tensor:
        target = (
            getattr(self.published, side) if self.published else master.new_empty(master.shape, dtype=dtype)
        )
        return target.copy_(master.to(self.dtype))


def _low_rank(x: Tensor, lora: Factors, ends: Tensor | None) -> Tensor:
    return multiply(multiply(x, lora.a, ends) * lora.scale, lora.b, ends)


class Projection(nn.Module):
    def __init__(self, base: nn.Module, lora: Lora | None, values: int) -> None:
        super().__init__()
        self.base, self.lora, self.values = base, lora, values
        self.merged: Tensor | None = None
        self.stack: Tensor | None = None

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        y = self.base(x, ends)
        return y if self.lora is None else y + self.lora(x, ends)

    def as_published(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        if self.merged is not None:
            return multiply(x, self.merged, ends)
        y = self.base(x, ends)
        return y + _low_rank(x, self.published, ends) if self.published else y

    @property
    def published(self) -> Factors | None:
        assert self.lora is None or self.lora.published, "decoding needs a published adapter"
        return None if self.lora is None else self.lora.published

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.base.dequantize(dtype) if self.merged is None else self.merged  # type: ignore[operator]

    @property
    def beside_unpacked(self) -> Factors | None:
        """The published LoRA, unless it is merged in."""
        return self.published if self.merged is None else None

    @torch.no_grad()
    def merge(self) -> None:
        """Holds base and published LoRA as one fp32 matrix until `merged` is cleared."""
        weight, lora = self.unpacked(torch.float32), self.beside_unpacked
        self.merged = torch.add(weight, lora.b @ lora.a, alpha=lora.scale) if lora else weight.detach()

    @property
    def packed(self) -> Packed | None:
        """The weight, if it is packed and Triton's back end multiplies it."""
        base = self.base
        return base.rowwise.packed if isinstance(base, PackedLayer) and base.backend == "triton" else None


def stack(projections: Sequence[Projection]) -> None:
    """On a GPU, moves unpacked weights that share their input into one matrix, which the first keeps."""
    weights: list[Tensor] = [p.base.weight for p in projections if isinstance(p.base, DenseLayer)]
    if len(weights) == len(projections) and weights[0].is_cuda and len({w.dtype for w in weights}) == 1:
        projections[0].stack = whole = torch.cat(weights)
        for weight, rows in zip(weights, whole.split([*map(len, weights)]), strict=True):
            weight.data = rows
