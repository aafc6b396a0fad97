"""Sorting stored tensors into weights: each with its scales, and stacked experts taken apart."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from nibble.checkpoint import interleaved
from nibble.checkpoint.conventions import conventions_of
from nibble.checkpoint.folder import text_config_of
from nibble.checkpoint.layouts import COMPRESSED_TENSORS, MODELOPT, MXFP4, Layout
from nibble.checkpoint.names import EXPERT, SHARD, natural_order
from nibble.checkpoint.spelling import Spelling
from nibble.checkpoint.tensor_file import DTYPE_NAMES, Stored, misshapen
from nibble.errors import Refusal
from nibble.nvfp4 import BLOCK
from nibble.nvfp4.mxfp4 import MX_BLOCK

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_ROLE = re.compile(
    r"(.*)\.(weight|weight_packed|weight_scale|weight_scale_2|weight_scale_inv|weight_global_scale"
    r"|input_scale|input_global_scale)"
)
# Stacked experts are bare parameters, so writers join the role on with an underscore, or leave it out.
_STACK_ROLE = re.compile(
    r"(.*\.experts\.(?:gate_up|gate|up|down)_proj)(?:_weight)?"
    r"(|_packed|_scale|_scale_2|_scale_inv|_global_scale|_input_scale|_input_global_scale)"
)
_STACK = re.compile(r"(.*)\.(?:experts\.(gate_up|gate|up|down)_proj|(input|output)_linear)")
_STACK_HOLDS = {"gate_up": ("gate", "up"), "input": ("gate", "up"), "output": ("down",)}
_MXFP4_TYPES = {(torch.uint8, torch.uint8), *((t, torch.float8_e8m0fnu) for t in (torch.uint8, torch.int8))}
_FOREIGN = {
    "qweight": "AWQ or GPTQ",
    "qzeros": "AWQ or GPTQ",
    "pre_quant_scale": "AWQ",
    "weight_g_idx": "GPTQ",
    "weight_zero_point": "an integer format",
    "absmax": "bitsandbytes",
    "gate_up_proj_blocks": "interleaved stacks of MXFP4",
    "down_proj_blocks": "interleaved stacks of MXFP4",
}


class Place(NamedTuple):
    """A weight is part number `part` of the `parts` equal parts of the tensor `name`."""

    name: str
    shape: tuple[int, ...]
    part: int = 0
    parts: int = 1
    is_interleaved: bool = False
    """Whether the parts lie as `interleaved.py` describes, and not one after another."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor of the model. With a layout it is NVFP4 or MXFP4; with block scales and no layout, FP8."""

    values: Stored
    shape: tuple[int, ...]
    origin: Place  # Where an unpacked copy keeps it: in the same stack, if it came from one.
    layout: Layout | None = None
    block_scales: Stored | None = None
    tensor_scale: Stored | None = None
    activation_scale: Stored | None = None
    name: str = ""  # In the checkpoint's own spelling, with experts one by one.

    @property
    def is_mxfp4(self) -> bool:
        return self.layout is not None and self.tensor_scale is None

    @property
    def tensors(self) -> list[Stored]:
        return [s for s in (self.values, self.block_scales, self.tensor_scale, self.activation_scale) if s]


def gather(
    tensors: dict[str, Stored], config: dict[str, Any], fp8_block: tuple[int, int]
) -> dict[str, Weight]:
    """Weights by nibble's name, in the model's order. Refuses missing and misshapen scales."""
    weights: dict[str, Weight] = {}
    modules: dict[str, dict[str, Stored]] = {}
    family, text = conventions_of(config), text_config_of(config)
    for name, stored in (interleaved.one_by_one(tensors) if family.interleaved else tensors).items():
        if kind := _FOREIGN.get(name.rpartition(".")[2]):
            raise Refusal(f"{name} in {stored.file} belongs to {kind}, not NVFP4")
        if match := _ROLE.fullmatch(name):
            modules.setdefault(match[1], {})[match[2]] = stored
        elif name.endswith(".scale") and _is_narrow(tensors.get(f"{name.removesuffix('scale')}weight")):
            modules.setdefault(name.removesuffix(".scale"), {})["weight_scale_inv"] = (
                stored  # As DeepSeek has it.
            )
        elif match := _STACK_ROLE.fullmatch(name):
            role = match[2][1:] if match[2].startswith("_input") else f"weight{match[2]}"
            modules.setdefault(match[1], {})[role] = stored
        elif stored.dtype in FP8:
            raise Refusal(f"{name} in {stored.file} is FP8, and has no scale that nibble knows")
        else:
            weights[name] = Weight(stored, stored.shape, Place(name, stored.shape))
    for module, roles in _with_shared_scales(modules).items():
        whole = _assemble(module, roles)
        stacked = len(whole.shape) == 3 and _STACK.fullmatch(module)
        if stacked and (family.transposed or family.interleaved):
            raise misshapen(whole.values, "experts stacked as [experts, out, in]")
        for name, weight in _unstack(whole, stacked, text) if stacked else [(f"{module}.weight", whole)]:
            if name in weights:
                raise Refusal(
                    f"{name} is stored twice: as {weights[name].values.name} and {weight.values.name}"
                )
            _check_scales(weight, fp8_block)
            if stacked and stacked[2] and f"{stacked[1]}.experts.gate_up_proj" not in modules:
                # transformers loads experts fused or one by one, but not as separate stacks.
                weight = replace(weight, origin=Place(name, weight.shape))
            weights[name] = weight
    experts = text.get("num_local_experts") or text.get("num_experts")
    if isinstance(experts, int) and (family.interleaved or family.stacks):
        weights = _in_stacks(weights, experts, family.stacks)
    spelling, renamed = Spelling.of(weights, family), dict[str, Weight]()
    for name, weight in weights.items():
        if (other := renamed.setdefault(spelling.own(name), replace(weight, name=name))).name != name:
            raise Refusal(f"{spelling.own(name)} is stored twice: as {other.name} and {name}")
    return {name: renamed[name] for name in sorted(renamed, key=natural_order)}


def _is_narrow(values: Stored | None) -> bool:
    return values is not None and values.dtype.itemsize == 1


def _with_shared_scales(modules: dict[str, dict[str, Stored]]) -> dict[str, dict[str, Stored]]:
    """A table that is stored in shards may have one scale for all of them, under its own name."""
    tables = {module: match["table"] for module in modules if (match := SHARD.fullmatch(module))}
    shared = {
        table: modules[table] for table in tables.values() if "weight" not in modules.get(table, ["weight"])
    }
    return {m: shared.get(tables.get(m, ""), {}) | roles for m, roles in modules.items() if m not in shared}


def fp8_block_of(weight: Weight, declared: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns that one FP8 scale covers: the matrix, a row, or a block of the declared size."""
    assert weight.block_scales is not None
    rows, columns = weight.shape
    grid = weight.block_scales.shape
    if grid == (math.ceil(rows / declared[0]), math.ceil(columns / declared[1])):
        return declared
    if not weight.block_scales.name.endswith("_inv"):  # That name is used for blocks alone.
        if grid == (rows, 1):
            return 1, columns
        if grid == (1, 1):
            return rows, columns
    raise misshapen(weight.block_scales, f"one scale for each {list(declared)} block of {list(weight.shape)}")


def _assemble(module: str, roles: dict[str, Stored]) -> Weight:
    some = next(iter(roles.values()))

    def take(role: str) -> Stored:
        if role not in roles:
            raise Refusal(f"{module}.{role} is missing from {some.file.parent}")
        return roles.pop(role)

    layout = COMPRESSED_TENSORS if {"weight_packed", "weight_global_scale"} & roles.keys() else None
    values = take("weight_packed" if layout else "weight")
    shape, block_scales, tensor_scale = values.shape, None, None
    if role := _role_of_exponents(values, roles):
        layout, shape, block_scales = layout or MXFP4, (*shape[:-1], 2 * shape[-1]), take(role)
    elif layout or values.dtype == torch.uint8:
        layout = layout or MODELOPT
        if values.dtype != torch.uint8 or len(shape) < 2 or shape[-1] % (BLOCK // 2):
            raise misshapen(values, f"NVFP4 codes: a U8 matrix whose width {BLOCK // 2} divides")
        shape, block_scales = (*shape[:-1], 2 * shape[-1]), take("weight_scale")
        if values.name.endswith("_blocks"):
            raise misshapen(block_scales, f"U8 {[*shape[:-1], shape[-1] // MX_BLOCK]} for each expert")
        tensor_scale = take(layout.tensor_scale)
    elif values.dtype in FP8:
        block_scales = take("weight_scale" if "weight_scale" in roles else "weight_scale_inv")
        grid = block_scales.shape
        if len(shape) == 2 and len(grid) != 2:  # One scale for the matrix, one for each row, or [a, 1, b, 1].
            block_scales = block_scales.part(0, grid[::2] if grid[1::2] == (1, 1) else (math.prod(grid), 1))
    elif not values.dtype.is_floating_point:
        raise misshapen(values, "floating-point values or NVFP4 codes")
    activation_scale = roles.pop("input_global_scale", None) or roles.pop("input_scale", None)
    for stray in roles.values():
        raise Refusal(
            f"{stray.name} in {stray.file} does not go with {DTYPE_NAMES[values.dtype]} {values.name}"
        )
    # Unpacked, a stack of experts is a bare parameter in transformers, whatever its codes were called.
    origin = Place(module if _STACK_ROLE.fullmatch(module) else f"{module}.weight", shape)
    return Weight(values, shape, origin, layout, block_scales, tensor_scale, activation_scale)


def _role_of_exponents(values: Stored, roles: dict[str, Stored]) -> str | None:
    """If the values are MXFP4: two to a byte, with a byte for each 32, and no scale for the matrix."""
    role = "weight_scale" if "weight_scale" in roles else "weight_scale_inv"
    if role not in roles or len(values.shape) < 2 or roles.keys() & {"weight_scale_2", "weight_global_scale"}:
        return None
    fits = roles[role].shape == (*values.shape[:-1], values.shape[-1] / (MX_BLOCK // 2))
    return role if fits and (values.dtype, roles[role].dtype) in _MXFP4_TYPES else None


def _unstack(stack: Weight, match: re.Match[str], text: dict[str, Any]) -> Iterator[tuple[str, Weight]]:
    """Splits [experts, out, in]. A fused gate and up holds each expert's gate rows, then its up rows."""
    kind = match[2] or match[3]
    projections = _STACK_HOLDS.get(kind, (kind,))
    experts, rows, columns = stack.shape
    hidden = rows if projections == ("down",) else columns
    if rows % len(projections) or hidden != text.get("hidden_size", hidden):
        raise misshapen(stack.values, "experts stacked as [experts, out, in]")
    parts = experts * len(projections)

    def matrix(stored: Stored, part: int) -> Stored:
        if stored.shape in ((), (1,), (experts,)):
            return scalar(stored, part).part(0, (1, 1))
        if len(stored.shape) != 3 or stored.shape[0] != experts:
            raise misshapen(stored, f"one matrix for each of {experts} experts")
        if stored.shape[1:] == (1, 1):
            return stored.part(part // len(projections), (1, 1))
        if stored.shape[1] % len(projections):
            raise misshapen(stored, "as many rows for gate as for up")
        return stored.part(part, (stored.shape[1] // len(projections), stored.shape[2]))

    def scalar(stored: Stored, part: int) -> Stored:
        count = math.prod(stored.shape)
        if count != 1 and (count not in (experts, parts) or stored.shape[0] != experts):
            raise misshapen(stored, f"one number for the stack, or for each of {experts} experts")
        return stored.part(part * count // parts, ())

    for part in range(parts):
        expert, which = divmod(part, len(projections))
        yield (
            f"{match[1]}.experts.{expert}.{projections[which]}_proj.weight",
            Weight(
                matrix(stack.values, part),
                (rows // len(projections), columns),
                stack.origin._replace(part=part, parts=parts),
                stack.layout,
                stack.block_scales and matrix(stack.block_scales, part),
                stack.tensor_scale and scalar(stack.tensor_scale, part),
                stack.activation_scale and scalar(stack.activation_scale, part),
            ),
        )


def _in_stacks(weights: dict[str, Weight], experts: int, names: tuple[str, str] | None) -> dict[str, Weight]:
    """Servers load quantized experts one by one. transformers needs stacks: these, or interleaved ones."""
    found = dict(weights)
    for name, weight in weights.items():
        if not names and (place := interleaved.place_of(name, weight.shape, experts)):
            found[name] = replace(weight, origin=Place(*place, True))
        elif names and (match := EXPERT.fullmatch(name)) and weight.block_scales and weight.origin.parts == 1:
            is_down, (rows, columns) = match["projection"] == "down_proj", weight.shape[-2:]
            stack = f"{match['experts'].removesuffix('.experts').removesuffix('.moe')}.{names[is_down]}"
            each = 1 if is_down else 2
            part = each * int(match["number"]) + (match["projection"] == "up_proj")
            origin = Place(stack, (experts, each * rows, columns), part, each * experts)
            found[name] = replace(weight, origin=origin)
    counts = Counter(weight.origin[:2] for weight in found.values())
    is_whole = all(w.origin.part < w.origin.parts == counts[w.origin[:2]] for w in found.values())
    return found if is_whole else weights  # A stack with a part missing would be written with zeros there.


def _check_scales(weight: Weight, fp8_block: tuple[int, int]) -> None:
    for scale in (weight.tensor_scale, weight.activation_scale):
        if scale and (math.prod(scale.shape) != 1 or not scale.dtype.is_floating_point):
            raise misshapen(scale, "one floating-point number")
    if not (scales := weight.block_scales):
        return
    if len(weight.shape) != 2:
        raise misshapen(weight.values, "a matrix")
    if weight.is_mxfp4:  # It was known by the shape and type of its scales.
        return
    if weight.layout:
        expected = (weight.shape[0], weight.shape[1] // BLOCK)
        if scales.shape != expected or scales.dtype not in (torch.float8_e4m3fn, torch.uint8):
            raise misshapen(scales, f"F8_E4M3 {list(expected)}")
    elif not scales.dtype.is_floating_point:
        raise misshapen(scales, "floating-point scales")
    else:
        fp8_block_of(weight, fp8_block)
