"""A frozen linear map, packed or dense, for one matrix or a stack of experts, with its LoRA."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nibble.nvfp4.grouped import grouped_matmul


def multiply(x: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    """`ends` says where each expert's rows of `x` end. A stack of one serves all rows."""
    if ends is None:
        return functional.linear(x, weight)
    if weight.shape[0] == 1:
        return functional.linear(x, weight[0])
    return grouped_matmul(x, weight, ends)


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

    No second copy exists, so a warm start cannot leave the optimizer with a stale one.
    """

    def __init__(self, a: nn.Parameter, b: nn.Parameter, scale: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.a, self.b, self.scale, self.dtype = a, b, scale, dtype

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.a.to(self.dtype).to(dtype), self.b.to(self.dtype).to(dtype)

    def forward(self, x: Tensor, ends: Tensor | None) -> Tensor:
        a, b = self.factors(x.dtype)
        return multiply(multiply(x, a, ends) * self.scale, b, ends)


class Projection(nn.Module):
    def __init__(self, base: nn.Module, lora: Lora | None, values: int) -> None:
        super().__init__()
        self.base, self.lora, self.values = base, lora, values
        self.merged: Tensor | None = None

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        if self.merged is not None:
            return multiply(x, self.merged, ends)
        y = self.base(x, ends)
        return y if self.lora is None else y + self.lora(x, ends)

    @torch.no_grad()
    def merge(self) -> None:
        """Holds base and LoRA as one fp32 matrix until `merged` is cleared."""
        weight = self.base.dequantize(torch.float32)  # type: ignore[operator]
        if self.lora is not None:
            a, b = self.lora.factors(torch.float32)
            weight = torch.add(weight, b @ a, alpha=self.lora.scale)
        self.merged = weight
