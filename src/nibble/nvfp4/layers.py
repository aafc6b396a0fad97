"""Frozen linear layers and stacks of experts whose weights stay packed, forward and backward."""

from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from nibble.errors import Refusal
from nibble.nvfp4 import blackwell
from nibble.nvfp4.codec import dequantize, quantize
from nibble.nvfp4.format import Packed
from nibble.nvfp4.gpus import capability, runs_triton
from nibble.nvfp4.grouped import check_groups, check_input, multiply_groups

Backend = Literal["auto", "torch", "triton", "te"]

# How many values are unpacked at once while the second layout is built.
VALUES_AT_A_TIME = 2**26


def resolve_backend(backend: Backend, device: torch.device | str) -> Backend:
    """The back end that will run on `device`, or a refusal that names one that can."""
    if backend not in get_args(Backend):
        raise Refusal(f"unknown back end {backend!r}; choose from {', '.join(get_args(Backend))}")
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Refusal("there is no CUDA GPU here; use the torch back end on the CPU")
    usable: Backend = "triton" if device.type == "cuda" and runs_triton(device) else "torch"
    if backend == "auto":
        return usable
    if backend == "triton" and not runs_triton(device):
        lack = "Triton and a CUDA GPU of compute capability 8.0 or more"
    elif backend == "te" and capability(device) < (10, 0):
        lack = "a Blackwell GPU (compute capability 10.0 or more)"
    elif backend == "te" and not find_spec("transformer_engine"):
        lack = "the transformer-engine package (the extra `te`)"
    else:
        if backend == "te":
            blackwell.load()
        return backend
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
    raise Refusal(f"the {backend} back end needs {lack}; on {name}, use the {usable} back end")


def packed_layer(packed: Packed, backend: Backend = "auto", layouts: Literal[1, 2] = 1) -> "PackedLayer":
    """A layer on the packed weight's device. `layouts=2` is the baseline that keeps a copy for backward."""
    if layouts not in (1, 2):
        raise Refusal(f"a quantized layer keeps 1 layout or 2, not {layouts!r}")
    if packed.codes.ndim not in (2, 3):
        raise Refusal(f"a quantized layer needs a matrix or a stack of them, not {packed.codes.ndim} axes")
    if layouts == 2 and packed.codes.shape[-2] % 16:
        raise Refusal(f"two layouts need an output width that 16 divides, not {packed.codes.shape[-2]}")
    backend = resolve_backend(backend, packed.codes.device)
    if backend == "te" and any(width % blackwell.WIDTH_MULTIPLE for width in packed.shape[-2:]):
        raise Refusal(
            f"the te back end needs widths that {blackwell.WIDTH_MULTIPLE} divides, "
            f"not {list(packed.shape[-2:])}; use the triton back end"
        )
    if layouts == 1:
        return PackedLayer(backend, packed)
    if backend == "te":
        return PackedLayer(backend, *blackwell.stock_layouts(packed))
    return PackedLayer(backend, packed, _quantize_transposed(packed))


class PackedLayer(nn.Module):
    """`x @ weight.T` for a weight [out, in], or the grouped product for experts [experts, out, in]."""

    held: Tensor | None = None
    """The weight unpacked, for as long as a sampler on a CPU lends it the room."""

    def __init__(self, backend: Backend, packed: Packed, transposed: Packed | None = None) -> None:
        super().__init__()
        self.backend = backend
        self.shape = packed.shape
        self.rowwise = PackedCopy(packed, backend == "triton")
        self.columnwise = None if transposed is None else PackedCopy(transposed, backend == "triton")

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """A matrix takes x [..., in]. Experts take x [tokens, in] and `ends`, as `grouped_matmul` does."""
        check_input(x, self.rowwise.codes.device)
        if len(self.shape) == 3:
            check_groups(x, self.shape, ends)
        elif ends is not None:
            raise Refusal("a single matrix takes no `ends`")
        elif x.shape[-1:] != self.shape[1:]:
            raise Refusal(f"a weight of shape {list(self.shape)} cannot multiply an input of {list(x.shape)}")
        rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        tracked = x.requires_grad and torch.is_grad_enabled()
        y = _PackedProduct.apply(rows, ends, self) if tracked else self.output(rows, ends)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.shape[0])

    def output(self, x: Tensor, ends: Tensor | None) -> Tensor:
        if self.held is not None:
            return x @ self.held.T if ends is None else multiply_groups(x, self.held, ends, True)
        if self.backend == "te":
            return blackwell.multiply(x, self.rowwise.packed, ends)
        return self._multiply(x, self.rowwise.packed, ends, transpose=True)

    def input_gradient(self, grad: Tensor, ends: Tensor | None) -> Tensor:
        if self.held is not None and self.columnwise is None:
            return grad @ self.held if ends is None else multiply_groups(grad, self.held, ends, False)
        if self.columnwise is None:  # FP4 tensor cores cannot read this axis, so `te` dequantizes too.
            return self._multiply(grad, self.rowwise.packed, ends, transpose=False)
        if self.backend == "te":
            return blackwell.multiply(grad, self.columnwise.packed, ends, stochastic=True)
        return self._multiply(grad, self.columnwise.packed, ends, transpose=True)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.rowwise.packed, dtype) if self.held is None else self.held.to(dtype)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def extra_repr(self) -> str:
        return f"shape={self.shape}, backend={self.backend}"

    def _multiply(self, x: Tensor, packed: Packed, ends: Tensor | None, transpose: bool) -> Tensor:
        if self.backend == "torch":
            weight = dequantize(packed, x.dtype)
            if ends is not None:
                return multiply_groups(x, weight, ends, transpose)
            return x @ (weight.T if transpose else weight)
        from nibble.nvfp4 import kernels

        return kernels.multiply(x, packed, ends, transpose)


class PackedCopy(nn.Module):
    """One packed copy of a weight. Its buffers are integers, which `.to(dtype)` leaves alone."""

    codes: Tensor
    block_scales: Tensor
    tensor_scale_bits: Tensor

    def __init__(self, packed: Packed, aligns: bool) -> None:
        super().__init__()
        scales = packed.aligned().block_scales if aligns else packed.block_scales.contiguous()
        self.register_buffer("codes", packed.codes.contiguous())
        self.register_buffer("block_scales", scales)
        self.register_buffer("tensor_scale_bits", packed.tensor_scale.contiguous().view(torch.int32))

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.block_scales, self.tensor_scale_bits.view(torch.float32))


class _PackedProduct(torch.autograd.Function):
    """Saves the layer, not a weight: backward reads the packed bytes again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor | None, layer: PackedLayer) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(ends)
        return layer.output(x, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layer.input_gradient(grad, *ctx.saved_tensors), None, None


def _quantize_transposed(packed: Packed) -> Packed:
    """The same weight quantized again, with its blocks along the output axis."""
    if packed.codes.ndim == 2:
        return quantize(dequantize(packed, torch.float32).T.contiguous())
    step = max(1, VALUES_AT_A_TIME // (2 * packed.codes[0].numel()))
    fields = (packed.codes, packed.block_scales, packed.tensor_scale)
    few_experts = (Packed(*part) for part in zip(*(field.split(step) for field in fields), strict=True))
    parts = [quantize(dequantize(few, torch.float32).mT.contiguous()) for few in few_experts]
    return Packed(
        torch.cat([part.codes for part in parts]),
        torch.cat([part.block_scales for part in parts]),
        torch.cat([part.tensor_scale for part in parts]),
    )
