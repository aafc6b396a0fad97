"""Stacks of experts in which gate's and up's rows alternate, as gpt-oss stores them.

| stack | shape |
| --- | --- |
| unquantized, FP8, or NVFP4 from ModelOpt, with its block scales | [experts, in, out] |
| MXFP4's `_blocks` and `_scales` | [experts, out, in / 32, 16] and [experts, out, in / 32] |
| `_bias` | [experts, out] |
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from nibble.checkpoint.tensor_file import Stored, misshapen
from nibble.errors import Refusal

_ROLES = {
    **{"": "weight", "_blocks": "weight", "_scales": "weight_scale", "_bias": "bias"},
    **{f"_{role}": role for role in ("weight_scale", "weight_scale_2", "input_scale")},
}
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(.*)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


def one_by_one(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The same bytes, under the names and in the shapes of experts that are stored apart."""
    found: dict[str, Stored] = {}
    for name, stored in tensors.items():
        match = _STACK.fullmatch(name)
        for new, part in _apart(match, tensors) if match else [(name, stored)]:
            if (other := found.setdefault(new, part)) is not part:
                raise Refusal(f"{new} is stored twice: as {other.name} and {name}")
    return found


def place_of(name: str, shape: tuple[int, ...], experts: int) -> tuple[str, tuple[int, ...], int, int] | None:
    """The unquantized stack that holds an expert's tensor, its shape, the tensor's part, and the parts."""
    if not (match := _EXPERT.fullmatch(name)) or len(shape) != (2 if match[4] == "weight" else 1):
        return None
    kind, each = ("down", 1) if match[3] == "down" else ("gate_up", 2)
    stack = f"{match[1]}.{kind}_proj{'_bias' * (match[4] == 'bias')}"
    part = each * int(match[2]) + (match[3] == "up")
    return stack, (experts, *shape[1:], each * shape[0]), part, each * experts


def part_of(stack: Stored, part: int, parts: int, is_transposed: bool = True) -> Stored:
    """One projection of one expert, as [out, in] or [out]."""
    experts, *sizes = stack.shape
    expert, which = divmod(part, each := parts // experts)
    whole = stack.part(expert, tuple(sizes))
    if len(sizes) == 1:
        return whole.strided(which, (sizes[0] // each,), (each,))
    if is_transposed:
        return whole.strided(which, (sizes[1] // each, sizes[0]), (each, sizes[1]))
    return whole.strided(which * sizes[1], (sizes[0] // each, sizes[1]), (each * sizes[1], 1))


def _apart(match: re.Match[str], tensors: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    stored, (prefix, kind, suffix) = tensors[match[0]], match.groups()
    stack, projections = f"{prefix}.{kind}_proj", kind.split("_")
    if suffix not in _ROLES:
        raise Refusal(f"{stored.name} in {stored.file} is no part of a stack of experts that nibble knows")
    values = stored if suffix == "_bias" else tensors.get(stack) or tensors.get(f"{stack}_blocks")
    if values is None:
        raise Refusal(f"{stack}{'_blocks' * (suffix == '_scales')} is missing from {stored.file.parent}")
    if not (values.shape and values.nbytes):
        raise misshapen(values, "a stack of experts")
    parts = values.shape[0] * len(projections)
    if suffix == "_blocks":
        if stored.dtype != torch.uint8 or stored.shape[3:] != (16,):
            raise misshapen(stored, "MXFP4 codes: U8 [experts, out, in / 32, 16]")
        if f"{stack}_scales" not in tensors:
            raise Refusal(f"{stack}_scales is missing from {stored.file.parent}")
        stored = replace(stored, shape=(*stored.shape[:2], 16 * stored.shape[2]))
    is_transposed, count = suffix not in ("_blocks", "_scales"), math.prod(stored.shape)
    # Only NVFP4 has a scale for each block here. Otherwise a scale is one number for a matrix.
    is_number = (
        "_scale" in suffix
        and is_transposed
        and not (suffix == "_weight_scale" and values.dtype == torch.uint8)
    )
    if (
        is_number
        and count != 1
        and (count not in (values.shape[0], parts) or stored.shape[0] != values.shape[0])
    ):
        raise misshapen(stored, f"one number for the stack, or for each of {values.shape[0]} experts")
    if not is_number and (
        len(stored.shape) != 3 - (suffix == "_bias")
        or stored.shape[0] != values.shape[0]
        or stored.shape[-1 if is_transposed else 1] % len(projections)
    ):
        raise misshapen(stored, f"{' and '.join(projections)} of each of {values.shape[0]} experts")
    for part in range(parts):
        expert, which = divmod(part, len(projections))
        yield (
            f"{prefix}.{expert}.{projections[which]}_proj.{_ROLES[suffix]}",
            stored.part(part * count // parts, ())
            if is_number
            else part_of(stored, part, parts, is_transposed),
        )
