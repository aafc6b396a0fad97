"""A model's weights under one set of names, whatever the layout, read a slice at a time."""

import math
import time
from collections.abc import KeysView, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.checkpoint.bulk import read_all
from nibble.checkpoint.conventions import conventions_of
from nibble.checkpoint.folder import CONFIG, locate, read_headers, read_json, text_config_of
from nibble.checkpoint.layouts import Declaration, read_declaration
from nibble.checkpoint.mxfp4 import Mxfp4Reader
from nibble.checkpoint.shards import ShardedTable
from nibble.checkpoint.spelling import Spelling
from nibble.checkpoint.tensor_file import ALL, Stored, bounds, require_finite
from nibble.checkpoint.weights import Weight, fp8_block_of, gather
from nibble.errors import Refusal
from nibble.nvfp4 import BLOCK, Packed

_E4M3_NAN = 0x7F  # With the sign bit, every byte from here on is NaN or negative.
SECONDS_TO_SETTLE = 2
"""A file that is newer could change again, and keep its time."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Names are those of an unpacked Hugging Face text model, with experts one by one. No file stays open."""

    folder: Path
    config: dict[str, Any] = field(repr=False)
    declaration: Declaration = field(repr=False)
    weights: dict[str, Weight] = field(repr=False)

    @staticmethod
    def open(model: str | Path) -> "Checkpoint":
        """Checks the config, the index and the headers of a folder or Hub model. It reads no tensor.

        That takes seconds, and a run asks thrice. So the last one is kept until its files change.
        """
        folder = locate(model)
        return _opened(folder, _version(folder))

    @staticmethod
    def forget() -> None:
        """The one that is kept."""
        _opened.cache_clear()

    def __contains__(self, name: str) -> bool:
        return name in self.weights

    @property
    def names(self) -> KeysView[str]:
        return self.weights.keys()

    @property
    def text_config(self) -> dict[str, Any]:
        return text_config_of(self.config)

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling.of([weight.name for weight in self.weights.values()], conventions_of(self.config))

    def is_beside_text_model(self, name: str) -> bool:
        """Whether it belongs to a vision tower, or to anything else beside a wrapped text model."""
        is_within = self.weights[name].name.startswith(f"{self.spelling.trunk}.")
        return self.spelling.is_wrapped and not (is_within or name.startswith("lm_head."))

    @property
    def packed_stacks(self) -> list[str]:
        """Granite's experts, where they are packed in its stacks. Servers load them only one by one."""
        return [name for name, w in self.weights.items() if w.layout and "put_linear." in w.values.name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._weight(name).shape

    def is_packed(self, name: str) -> bool:
        return self._weight(name).layout is not None

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor | Packed:
        """Reads just this slice.

        NVFP4 bytes come as stored, MXFP4 as the same in NVFP4, FP8 as bf16, and the rest in its own type.
        """
        weight = self._weight(name)
        if weight.layout:
            _require_whole_blocks(weight, columns)
            if weight.is_mxfp4:
                return self._mxfp4.packed(name, rows, columns)
            return _read_packed(weight, rows, columns)
        if weight.block_scales:
            values = _read_fp8(weight, rows, columns, self.declaration.fp8_block)
        else:
            values = weight.values.read(rows, columns)
        return require_finite(values, weight.values.name, weight.values.file)

    def read_onto(
        self, device: torch.device, names: Sequence[str], rows: slice = ALL, columns: slice = ALL
    ) -> Tensor | Packed | None:
        """What `read` gives for each, stacked, and several times as fast.

        None for what is converted or cut within its rows, and for values that `read` would refuse.
        """
        weights = [self._weight(name) for name in names]
        first, forms = weights[0], {(w.layout, *map(_form, _read_of(w))) for w in weights}
        is_as_stored = not first.is_mxfp4 and bool(first.layout or not first.block_scales)
        is_strided = any(stored.strides for stored in _read_of(first))
        if len(forms) > 1 or not is_as_stored or is_strided or len(first.shape) != 2:
            return None
        top, bottom = bounds(rows, first.shape[0], first.values.name)
        left, right = bounds(columns, first.shape[1], first.values.name)
        if top == bottom or not 0 < right - left == first.shape[1]:
            return None

        def stacked(parts: Sequence[Stored]) -> Tensor:
            if (shape := (bottom - top, parts[0].shape[1])) != parts[0].shape:
                skipped = top * shape[1] * parts[0].dtype.itemsize
                parts = [replace(part, offset=part.offset + skipped, shape=shape) for part in parts]
            return read_all(parts, device)

        stored = list(zip(*map(_read_of, weights), strict=True))
        values = stacked(stored[0])
        if not first.layout:
            return values if all(map(math.isfinite, values.aminmax())) else None
        block_scales = stacked(stored[1]).view(torch.uint8)
        tensor_scale = read_all(stored[2], torch.device("cpu")).float().view(-1)
        tensor_scale = tensor_scale.reciprocal() if first.layout.divides else tensor_scale
        is_sound = block_scales.max() < _E4M3_NAN and ((tensor_scale >= 0) & tensor_scale.isfinite()).all()
        return Packed(values, block_scales, tensor_scale.to(device)) if is_sound else None

    def read_exactly(self, name: str, rows: slice = ALL) -> Tensor | Packed:
        """As `read`, but MXFP4 comes in fp32, and so also where its scales span more than NVFP4's can."""
        return self._mxfp4.exact(name, rows) if self._weight(name).is_mxfp4 else self.read(name, rows)

    @cached_property
    def _mxfp4(self) -> Mxfp4Reader:
        return Mxfp4Reader(self.weights)

    def table(self, names: Sequence[str]) -> ShardedTable:
        return ShardedTable([self._weight(name) for name in names], self.declaration.fp8_block)

    def bands(self, name: str, values: int) -> list[slice]:
        """Ranges of rows that cover the tensor, each with about `values` values."""
        shape = self.shape(name)
        if len(shape) < 2 or not math.prod(shape):
            return [ALL]
        if self.weights[name].origin.is_interleaved:  # Any band of it lies all over the matrix.
            return [slice(0, shape[0])]
        step = max(1, values // math.prod(shape[1:]))
        return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]

    def _weight(self, name: str) -> Weight:
        if name not in self.weights:
            raise Refusal(f"{self.folder} has no tensor {name}")
        return self.weights[name]


def _version(folder: Path) -> object:
    try:
        files = {file: file.stat() for file in (*folder.glob("*.json"), *folder.rglob("*.safetensors"))}
    except OSError:
        return object()
    if any(time.time() - each.st_ctime < SECONDS_TO_SETTLE for each in files.values()):
        return object()
    return frozenset((file, x.st_dev, x.st_ino, x.st_size, x.st_ctime_ns) for file, x in files.items())


@lru_cache(1)
def _opened(folder: Path, version: object) -> Checkpoint:
    config = read_json(folder / CONFIG)
    declaration = read_declaration(folder, config)
    weights = gather(read_headers(folder), config, declaration.fp8_block)
    return Checkpoint(folder, config, declaration, weights)


def _read_of(weight: Weight) -> list[Stored]:
    return [stored for stored in (weight.values, weight.block_scales, weight.tensor_scale) if stored]


def _form(stored: Stored) -> object:
    return stored.dtype, stored.shape, stored.strides


def _require_whole_blocks(weight: Weight, columns: slice) -> None:
    left, right = bounds(columns, weight.shape[1], weight.values.name)
    if left % BLOCK or right % BLOCK:
        raise Refusal(
            f"{weight.values.name} cannot be cut at columns {left}:{right}, inside a block of {BLOCK}"
        )


def _read_packed(weight: Weight, rows: slice, columns: slice) -> Packed:
    assert weight.layout and weight.block_scales and weight.tensor_scale
    left, right = bounds(columns, weight.shape[1], weight.values.name)
    block_scales = weight.block_scales.read(rows, slice(left // BLOCK, right // BLOCK)).view(torch.uint8)
    if block_scales.numel() and block_scales.max() >= _E4M3_NAN:
        raise Refusal(
            f"{weight.block_scales.name} in {weight.block_scales.file} holds a NaN or negative scale"
        )
    stored = weight.tensor_scale.read().float().reshape(())
    tensor_scale = stored.reciprocal() if weight.layout.divides else stored
    if not 0 <= tensor_scale < torch.inf:
        raise Refusal(
            f"{weight.tensor_scale.name} in {weight.tensor_scale.file} is {stored.item()}, not a scale"
        )
    return Packed(weight.values.read(rows, slice(left // 2, right // 2)), block_scales, tensor_scale)


def _read_fp8(weight: Weight, rows: slice, columns: slice, declared: tuple[int, int]) -> Tensor:
    assert weight.block_scales
    height, width = fp8_block_of(weight, declared)
    top, bottom = bounds(rows, weight.shape[0], weight.values.name)
    left, right = bounds(columns, weight.shape[1], weight.values.name)
    scales = weight.block_scales.read().float()
    require_finite(scales, weight.block_scales.name, weight.block_scales.file)
    scale_column = torch.arange(left, right, device="cpu") // width
    result = torch.empty(bottom - top, right - left, dtype=torch.bfloat16, device="cpu")
    for start in range(top, bottom, 256):  # In bands, so that no fp32 copy of the whole slice exists.
        stop = min(start + 256, bottom)
        factors = scales[torch.arange(start, stop, device="cpu") // height].index_select(1, scale_column)
        result[start - top : stop - top] = factors.mul_(
            weight.values.read(slice(start, stop), columns).float()
        )
    return result
