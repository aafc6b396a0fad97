"""Launches few_rows.cu, the forward product for decoding, with what surrounds it in an MLP folded in."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from nibble.nvfp4.factors import Factors
from nibble.nvfp4.format import Packed
from nibble.nvfp4.gpus import capability
from nibble.nvfp4.kernels.ahead import is_rehearsing
from nibble.nvfp4.kernels.codec import scale_stride
from nibble.nvfp4.kernels.schedule import multiprocessors
from nibble.nvfp4.kernels.shrink import shrink

MOST_TILES = 2**16 - 1  # The second axis of a grid.
MOST_SPLITS = 8  # The blocks of a cluster.
SWIGLU = (1.0, 0.0, 0.0, 0.0)
"""SLOPE, CUBIC, LIMIT and SHIFT of `gate` in few_rows.cu."""


class Tiling(NamedTuple):
    """few_rows.cu explains the names."""

    tokens: int
    warps: int
    chunk: int
    stages: int
    blocks: int
    """To run at once on a multiprocessor, which limits the registers."""
    splits: int = 1

    @property
    def shared_bytes(self) -> int:
        return self.chunk * (18 * self.warps * self.stages + 4 * self.tokens)


class Down(NamedTuple):
    """The experts' second product. Its tiles are of as many tokens as the first's."""

    weight: Packed
    tiling: Tiling
    lora: Factors | None
    bias: Tensor | None
    zeros: Tensor
    """An int32 for each row, which the launches count in."""


class _Matrix(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("codes", "scales", "tensor_scale", "lora_b", "shrunk", "bias")
        ),
        ("lora_stride", ctypes.c_longlong),
    )


class _Handover(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("counts", "lora_a", "shrunk")),
        ("lora_stride", ctypes.c_longlong),
        ("scale", ctypes.c_float),
        ("blocks", ctypes.c_int),
    )


class _Problem(ctypes.Structure):
    _fields_ = (
        ("matrices", _Matrix * 2),
        *((name, ctypes.c_void_p) for name in ("x", "y", "ends", "order")),
        ("rows", ctypes.c_longlong),
        ("handover", _Handover),
    )


def suits(x: Tensor, packed: Packed, rank: int = 0) -> bool:
    return not lack(x.dtype, packed, rank) and x.data_ptr() % 16 == 0 and len(x) <= MOST_TILES


def lack(dtype: torch.dtype, packed: Packed, rank: int = 0) -> str | None:
    """What the kernel needs and does not have here."""
    (out_features, in_features), scales = packed.shape[-2:], packed.block_scales
    if dtype != torch.bfloat16:
        return "bf16"
    if in_features % 32 or out_features % 16:
        return f"inputs that 32 divides and outputs that 16 does, not {in_features} and {out_features}"
    if rank % 2:
        return "an even LoRA rank"
    if (packed.codes.data_ptr() | scales.data_ptr()) % 16 or scales.stride(-2) % (
        8 if in_features % 256 else 16
    ):
        return "aligned weights"
    return None if _runs(scales.device) else "an Ampere GPU or later, and the package cuda-bindings"


@cache
def _runs(device: torch.device) -> bool:
    return capability(device) >= (8, 0) and bool(find_spec("cuda") and find_spec("cuda.bindings"))


def choose(rows_an_expert: float, packed: Packed) -> Tiling:
    """The quickest of those tried on an H100. Elsewhere all fit the shared memory from Ampere on."""
    out_features, in_features = packed.shape[-2:]
    is_lone, device = packed.codes.ndim == 2, packed.codes.device
    if is_lone:
        tokens = 16 if rows_an_expert <= 16 else 32
    else:  # About twice the mean, since routing is never even.
        tokens = 8 if rows_an_expert <= 4 else 16 if rows_an_expert <= 8 else 32
    if tokens == 32 and in_features % 256 == 0 and not is_lone and capability(device) == (9, 0):
        tiling = Tiling(tokens, warps=8, chunk=256, stages=2, blocks=2)  # More weights meet each row of x.
    elif in_features % 256 or (tokens == 32 and in_features < 1024):
        tiling = Tiling(tokens, warps=4, chunk=128, stages=2, blocks=5)
    elif tokens == 8 and in_features == 2048 and rows_an_expert >= 1:
        tiling = Tiling(tokens, warps=4, chunk=512, stages=1, blocks=4)
    elif tokens == 8 and in_features % 512 == 0 and in_features > 2048:
        tiling = Tiling(tokens, warps=4, chunk=512, stages=2, blocks=2)
    else:
        tiling = Tiling(tokens, warps=4, chunk=256, stages=2, blocks=3)
    if not is_lone or capability(device) < (9, 0):
        return tiling
    # A lone matrix has too few tiles to fill the GPU, so clusters of blocks share each.
    tiles = triton.cdiv(out_features, 32 * tiling.warps) * math.ceil(rows_an_expert / tokens)
    most = min(MOST_SPLITS, 2 * multiprocessors(device) // tiles)
    chunks = math.ceil(in_features / tiling.chunk)
    return tiling._replace(splits=max((n for n in range(1, most + 1) if chunks % n == 0), default=1))


def multiply(
    x: Tensor,
    weights: Sequence[Packed],
    ends: Tensor | None,
    tiling: Tiling,
    loras: Sequence[Factors | None] = (None,),
    order: Tensor | None = None,
    gather: int = 0,
    activation: Sequence[float] = SWIGLU,
    biases: Sequence[Tensor | None] = (),
    down: Down | None = None,
) -> Tensor:
    """x times one transposed weight with its LoRA, or for two of them, the first's gating of the second.

    With `order` and `gather`, row r is row `order[r] // gather` of x. With `order` alone, it goes to row
    `order[r]` of the result. So do the rows of `down`, which takes the first result and gives the last.
    Rows beyond `ends[-1]` are not written.
    Each weight has a bias [experts, out], or none has.
    """
    adapted, is_hopper = [lora for lora in loras if lora], capability(x.device) >= (9, 0)
    # An A that all experts share meets each row of x once, and not once for each of its experts.
    shrunk_as_x = bool(adapted) and math.prod(adapted[0].a.shape[:-2]) == 1
    groups = (None, None, 0) if shrunk_as_x else (ends, order, gather)
    # This stays allocated until both are launched, since the second writes while the first still reads.
    shrunk = list(shrink(x, adapted, *groups, tiling.tokens)) if adapted else []
    first = _Launch(x, weights, ends, tiling, loras, shrunk, order, gather, biases)
    first.macros |= {"SHRUNK_AS_X": int(shrunk_as_x), "ACTIVATION": _floats(activation)}
    if down is None:
        return first.start(early=is_hopper and bool(adapted))
    assert down.tiling.tokens == tiling.tokens and ends is not None
    handover, rank = _Handover(_address(down.zeros), blocks=first.grid[0]), _rank([down.lora])
    narrow = x.new_empty(len(first.y), rank)
    if down.lora:
        handover.lora_a, handover.shrunk = _address(down.lora.a), _address(narrow)
        handover.lora_stride, handover.scale = _experts_stride(down.lora.a), down.lora.scale
    second = _Launch(first.y, [down.weight], ends, down.tiling, [down.lora], [narrow], order, 0, [down.bias])
    first.problem.handover = second.problem.handover = handover
    first.macros |= {"HANDS_OVER": 1, "NEXT_RANK": rank}
    second.macros |= {"TAKES_OVER": 1}
    first.start(early=is_hopper and bool(adapted))
    return second.start(early=is_hopper)


class _Launch:
    def __init__(
        self,
        x: Tensor,
        weights: Sequence[Packed],
        ends: Tensor | None,
        tiling: Tiling,
        loras: Sequence[Factors | None],
        shrunk: Sequence[Tensor],
        order: Tensor | None,
        gather: int,
        biases: Sequence[Tensor | None],
    ) -> None:
        rows, gated = len(x if order is None else order), len(weights) == 2
        experts, (out_features, in_features) = weights[0].tensor_scale.numel(), weights[0].shape[-2:]
        self.y, self._tiling = x.new_empty(rows, out_features), tiling
        self.macros: dict[str, object] = {
            "IN": in_features,
            "OUT": out_features,
            "SCALE_STRIDE": weights[0].block_scales.stride(-2),
            "EXPERTS": experts,
            "GATED": int(gated),
            "RANK": _rank(loras),
            "BIASED": int(any(bias is not None for bias in biases)),
            "GATHER": gather,
            "SCATTER": int(order is not None and not gather),
            "ACTIVATION": _floats(SWIGLU),
            **dict.fromkeys(("SHRUNK_AS_X", "HANDS_OVER", "NEXT_RANK", "TAKES_OVER"), 0),
        }
        matrices, parts = [], iter(shrunk)
        for packed, lora, bias in zip(weights, loras, biases or [None] * len(weights), strict=True):
            assert scale_stride(packed) == weights[0].block_scales.stride(-2)
            matrix = _Matrix(
                _address(packed.codes), packed.block_scales.data_ptr(), _address(packed.tensor_scale)
            )
            matrix.bias = _address(bias)
            if lora:
                matrix.lora_b, matrix.shrunk = _address(lora.b), _address(next(parts))
                matrix.lora_stride = _experts_stride(lora.b)
            matrices.append(matrix)
        self.problem = _Problem((matrices[0], matrices[-1]), *map(_address, (x, self.y, ends, order)), rows)
        tiles = min(rows, (rows + experts * (tiling.tokens - 1)) // tiling.tokens)
        self.grid = triton.cdiv(out_features, tiling.warps * (16 if gated else 32)), tiles, tiling.splits

    def start(self, early: bool) -> Tensor:
        if not is_rehearsing():
            _kernel(self.y.device, self._tiling, **self.macros).launch(self.grid, self.problem, early)
        return self.y


def _rank(loras: Sequence[Factors | None]) -> int:
    return next((lora.b.shape[-1] for lora in loras if lora), 0)


def _experts_stride(factor: Tensor) -> int:
    return factor.stride(0) if factor.ndim == 3 and len(factor) > 1 else 0


def _floats(numbers: Sequence[float]) -> str:
    return ",".join(f"{float(number)!r}f" for number in numbers)


def compile_for(capability: tuple[int, int], tiling: Tiling, **macros: object) -> bytes:
    from nibble.nvfp4.kernels.nvrtc import compile_source

    sizes = {name.upper(): value for name, value in tiling._asdict().items()}
    return compile_source("few_rows.cu", macros | sizes, capability)


@cache
def _kernel(device: torch.device, tiling: Tiling, **macros: object) -> Any:
    from nibble.nvfp4.kernels.nvrtc import Kernel

    code = compile_for(capability(device), tiling, **macros)
    return Kernel(code, "product", 32 * tiling.warps, tiling.shared_bytes, device)


def _address(tensor: Tensor | None) -> int | None:
    assert tensor is None or tensor.is_contiguous()
    return None if tensor is None else tensor.data_ptr()
