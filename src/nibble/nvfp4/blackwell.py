"""The `te` back end: Transformer Engine multiplies on Blackwell's FP4 tensor cores.

It follows the source of Transformer Engine 2.21. The product is W4A4, so x is quantized too. Transformer
Engine takes the groups as a list, so unlike the Triton back end this one reads `ends` on the host.
"""

import ctypes
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.errors import Refusal
from nibble.nvfp4.codec import dequantize
from nibble.nvfp4.format import BLOCK, LARGEST_BLOCK_SCALE, LARGEST_CODE, Packed
from nibble.system import extras

# Transformer Engine keeps a tensor's largest magnitude, where a checkpoint keeps that divided by this.
AMAX_OVER_SCALE = LARGEST_CODE * LARGEST_BLOCK_SCALE
# It wants scales in whole tiles of 128 x 4, which it reorders for cuBLAS itself, and groups of 128 tokens.
TILE_ROWS, TILE_BLOCKS = 128, 4
# cuBLAS wants rows of codes in multiples of 16 bytes.
WIDTH_MULTIPLE = 32


@cache
def load() -> ModuleType:
    """The package, or a refusal that says why it cannot be used. This needs no GPU."""
    cure = f"{extras.install_te()}, with no other CUDA on LD_LIBRARY_PATH, or set model.backend=triton"
    if (version := cublas()) and (fault := cublas_fault(version)):
        raise Refusal(f"the te back end cannot use cuBLAS {version}, which {fault}; {cure}")
    try:
        import transformer_engine.pytorch
    except Exception as error:  # A library that does not fit raises OSError, RuntimeError or AssertionError.
        raise Refusal(f"Transformer Engine does not load ({error}); {cure}") from None
    return transformer_engine


def cublas() -> str | None:
    """The version that torch has loaded, which is the host's if LD_LIBRARY_PATH says so."""
    try:
        number = ctypes.CDLL("libcublasLt.so.13").cublasLtGetVersion()
    except OSError:
        return None
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def cublas_fault(version: str) -> str | None:
    release = tuple(map(int, version.split(".")[:3]))
    if release < (13, 2):
        return "lacks a symbol that came with 13.2"
    return "can ignore an NVFP4 tensor's scale" if release == (13, 4, 0) else None


def rowwise_fields(packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """Row-wise data, scales and amax, each with a leading axis of experts. The codes are not copied."""
    rows, blocks = packed.block_scales.shape[-2:]
    scales = packed.block_scales.view(-1, rows, blocks)
    if rows % TILE_ROWS or blocks % TILE_BLOCKS:
        scales = F.pad(scales, (0, -blocks % TILE_BLOCKS, 0, -rows % TILE_ROWS))
    codes = packed.codes.view(-1, *packed.codes.shape[-2:])
    return codes, scales, packed.tensor_scale.view(-1, 1) * AMAX_OVER_SCALE


def multiply(x: Tensor, packed: Packed, ends: Tensor | None, stochastic: bool = False) -> Tensor:
    """x [tokens, in] times the transposed weight. Stock gradients are rounded stochastically."""
    from transformer_engine.pytorch import NVFP4Quantizer
    from transformer_engine.pytorch.cpp_extensions import general_grouped_gemm

    if len(x) == 0:
        return x.new_empty(0, packed.shape[-2])
    bounds = [0, len(x)] if ends is None else [0, *ends.tolist()]
    groups = {expert: x[start:end] for expert, (start, end) in enumerate(pairwise(bounds)) if end > start}
    padded = [F.pad(rows, (0, 0, 0, -len(rows) % TILE_ROWS)).contiguous() for rows in groups.values()]
    sizes = [len(rows) for rows in padded]
    y = x.new_empty(sum(sizes), packed.shape[-2])
    codes, scales, amax = rowwise_fields(packed)
    with torch.cuda.device_of(x), torch.no_grad():
        quantizer = NVFP4Quantizer(rowwise=True, columnwise=False, stochastic_rounding=stochastic)
        general_grouped_gemm(
            [_rowwise_tensor(codes[expert], scales[expert], amax[expert], x.dtype) for expert in groups],
            [quantizer(rows) for rows in padded],
            [y],
            quantization_params=[None] * len(groups),
            out_dtype=x.dtype,
            layout="TN",
            m_splits=sizes,
            single_output=True,
        )
    return torch.cat([part[: len(rows)] for part, rows in zip(y.split(sizes), groups.values(), strict=True)])


def stock_layouts(packed: Packed) -> tuple[Packed, Packed]:
    """The weight and its transpose as the stock recipe stores them, quantized again in blocks of 16 x 16."""
    from transformer_engine.pytorch import NVFP4Quantizer

    if packed.codes.ndim == 3:
        fields = zip(packed.codes, packed.block_scales, packed.tensor_scale, strict=True)
        rowwise, columnwise = zip(*(stock_layouts(Packed(*expert)) for expert in fields), strict=True)
        return Packed.stack(rowwise), Packed.stack(columnwise)
    with torch.cuda.device_of(packed.codes), torch.no_grad():
        quantizer = NVFP4Quantizer(rowwise=True, columnwise=True, with_2d_quantization=True)
        both = quantizer(dequantize(packed, torch.bfloat16))
    return (
        _packed(both._rowwise_data, both._rowwise_scale_inv, both._amax_rowwise),
        _packed(both._columnwise_data, both._columnwise_scale_inv, both._amax_columnwise),
    )


def _packed(codes: Tensor, scales: Tensor, amax: Tensor) -> Packed:
    rows, blocks = len(codes), 2 * codes.shape[1] // BLOCK
    return Packed(codes, scales[:rows, :blocks].contiguous(), amax.view(()) / AMAX_OVER_SCALE)


def _rowwise_tensor(codes: Tensor, scales: Tensor, amax: Tensor, dtype: torch.dtype) -> Any:
    from transformer_engine.pytorch import NVFP4TensorStorage
    from transformer_engine.pytorch.constants import DType

    return NVFP4TensorStorage(
        rowwise_data=codes,
        rowwise_scale_inv=scales,
        columnwise_data=None,
        columnwise_scale_inv=None,
        amax_rowwise=amax,
        amax_columnwise=None,
        fp4_dtype=DType.kFloat4E2M1,
        scale_dtype=DType.kFloat8E4M3,
        quantizer=None,
        with_gemm_swizzled_scales=False,
        fake_dtype=dtype,
    )
