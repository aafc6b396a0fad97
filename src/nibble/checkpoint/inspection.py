"""What a checkpoint holds, and what is wrong with it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nibble.checkpoint import for_vllm
from nibble.checkpoint.layouts import LAYOUTS
from nibble.checkpoint.names import EXPERT, fused_with, is_linear, is_routed, module_of
from nibble.checkpoint.reader import Checkpoint
from nibble.checkpoint.tensor_file import DTYPE_NAMES, require_finite
from nibble.checkpoint.weights import Weight
from nibble.errors import Refusal
from nibble.nvfp4 import Packed
from nibble.system.progress import progress

_BAND = 1 << 22


def describe(checkpoint: Checkpoint, read_values: bool = True) -> dict[str, Any]:
    """`problems` make the model wrong or unreadable. `warnings` are traps for a server, not for nibble."""
    weights = checkpoint.weights
    groups: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for weight in weights.values():
        group = groups[re.sub(r"(?<=\.)\d+(?=\.)", "*", module_of(weight.name)), _storage(weight)]
        group.update(
            tensors=1, parameters=math.prod(weight.shape), bytes=sum(s.nbytes for s in weight.tensors)
        )
    total = sum(groups.values(), Counter[str]())
    packed = sum((group for (_, storage), group in groups.items() if storage.endswith("FP4")), Counter[str]())
    layouts = sorted({weight.layout.name for weight in weights.values() if weight.layout})
    fp8 = any(weight.block_scales for weight in weights.values())
    return {
        "format_version": 1,
        "model_type": checkpoint.config.get("model_type"),
        "layout": " and ".join(layouts) or ("fp8" if fp8 else "unquantized"),
        "shards": len({stored.file for weight in weights.values() for stored in weight.tensors}),
        "parameters": total["parameters"],
        "packed_parameters": packed["parameters"],
        "bytes": total["bytes"],
        "bits_per_weight": 8 * total["bytes"] / max(total["parameters"], 1),
        "activation_scales": sum(weight.activation_scale is not None for weight in weights.values()),
        "groups": [{"name": name, "storage": storage, **group} for (name, storage), group in groups.items()],
        "problems": [*_missing_parts(checkpoint), *(_bad_values(checkpoint) if read_values else ())],
        "warnings": list(server_traps(checkpoint)),
    }


def server_traps(checkpoint: Checkpoint) -> Iterator[str]:
    """nibble goes by the tensors. A server goes by the config, and fuses modules."""
    stated, weights = checkpoint.declaration, checkpoint.weights
    packed = [name for name, weight in weights.items() if weight.tensor_scale]
    found: dict[str, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        # DeepSeek declares FP8, and says elsewhere that its experts are in four bits.
        if weight.layout and weight.layout.name != stated.method and not (weight.is_mxfp4 and stated.fp8):
            found[f"quantized in the {weight.layout.name} layout, which the config does not declare"].append(
                name
            )
        elif stated.method in LAYOUTS and (weight.layout or is_linear(name, weight.shape)):
            listed = any(stated.leaves_unpacked(module_of(n)) for n in {weight.name, weight.origin.name})
            if listed and weight.layout:
                found["quantized, but declared unquantized"].append(name)
            elif not listed and not weight.block_scales:
                found["unquantized, but not on the config's list of unquantized modules"].append(name)
    for name in packed:
        if stated.fp4_activations and not weights[name].activation_scale:
            found["no activation scale, though the config declares 4-bit activations"].append(name)
        if name.endswith(".kv_b_proj.weight"):
            found["SGLang reads this layer as unquantized; to serve it, use --pack experts"].append(name)
        group = [other for other in fused_with(name) if other in weights and weights[other].layout]
        with suppress(Refusal):  # A bad scale is listed among the problems.
            if name == group[0] and len(group) > 1 and len({_tensor_scale(checkpoint, n) for n in group}) > 1:
                trap = "its tensor scale differs from those it is fused with; SGLang's Marlin kernels use one"
                found[trap].append(name)
    if checkpoint.spelling.conventions.interleaved and (experts := list(filter(is_routed, packed))):
        found["vLLM and SGLang load this family's experts only in MXFP4 or bf16"] = experts
    if misread := for_vllm.misread(checkpoint):
        found["vLLM takes this layer for unquantized; `nibble quantize` makes a copy that it reads"] = misread
    if stacks := checkpoint.packed_stacks:
        found[
            "quantized in a stack, which servers misread; `nibble quantize` makes a copy that they read"
        ] = stacks
    for trap, names in found.items():
        others = f" and {len(names) - 1} more" if names[1:] else ""
        yield f"{module_of(weights[names[0]].name)}{others}: {trap}"


def _storage(weight: Weight) -> str:
    return "MXFP4" if weight.is_mxfp4 else "NVFP4" if weight.layout else DTYPE_NAMES[weight.values.dtype]


def _tensor_scale(checkpoint: Checkpoint, name: str) -> float:
    empty = checkpoint.read(name, slice(0, 0))
    assert isinstance(empty, Packed)
    return float(empty.tensor_scale)


def _missing_parts(checkpoint: Checkpoint) -> Iterator[str]:
    projections: dict[str, set[str]] = defaultdict(set)
    for name in checkpoint.names:
        if name.endswith(".weight") and (match := EXPERT.fullmatch(name)):
            projections[match["experts"]].add(match["projection"])
    keys = ("n_routed_experts", "num_local_experts", "num_experts")
    config, stored = checkpoint.text_config, checkpoint.spelling.stored
    count = next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
    for experts, leaves in projections.items():
        expected = (f"{experts}.{n}.{leaf}.weight" for n in range(count) for leaf in sorted(leaves))
        if absent := next((name for name in expected if name not in checkpoint), None):
            yield f"{stored(absent)} is missing: the config has {count} experts"
    layers = {
        int(match[1]) for name in checkpoint.names if (match := re.match(r"model\.layers\.(\d+)\.", name))
    }
    depth = config.get("num_hidden_layers")
    if (
        layers
        and isinstance(depth, int)
        and (gap := next((n for n in range(depth) if n not in layers), -1)) >= 0
    ):
        yield f"{checkpoint.spelling.trunk}.layers.{gap} is missing: the config has {depth} layers"


def _bad_values(checkpoint: Checkpoint) -> Iterator[str]:
    with progress("inspect", len(checkpoint.names)) as advance:
        for name, weight in checkpoint.weights.items():
            try:
                for rows in checkpoint.bands(name, _BAND):
                    checkpoint.read(name, rows)
                if scale := weight.activation_scale:
                    require_finite(scale.read(), scale.name, scale.file)
            except Refusal as refusal:
                yield str(refusal)
            advance()
