"""Whole checkpoints into NVFP4 and out of it."""

from pathlib import Path
from typing import Any

from nibble.checkpoint.folder import portable_name, require_new, unpacked_origin
from nibble.checkpoint.layouts import LAYOUTS
from nibble.checkpoint.names import (
    EMBED_TOKENS,
    SHARD,
    Pack,
    is_linear,
    is_routed,
    layer_of,
    module_of,
    packs,
)
from nibble.checkpoint.reader import Checkpoint
from nibble.checkpoint.rewrite import Rewrite
from nibble.errors import Refusal
from nibble.nvfp4 import BLOCK
from nibble.system.progress import notice


def quantize_checkpoint(
    model: str | Path, target: Path, layout: str = "modelopt", pack: Pack | None = None
) -> dict[str, Any]:
    """Writes an NVFP4 copy of `model`, and returns the report of errors that it leaves in `target`."""
    return plan_packing(model, target, layout, pack).write(target, "quantize")


def plan_packing(model: str | Path, target: Path, layout: str, pack: Pack | None) -> Rewrite:
    source = open_source(model, target)
    packed = choose_packed(source, pack)
    if spare := [
        name for name, weight in source.weights.items() if weight.activation_scale and name not in packed
    ]:
        notice(f"{len(spare)} layers stay unquantized and lose their activation scales, such as {spare[0]}")
    origin = (
        unpacked_origin(source.folder) if any(map(source.is_packed, source.names)) else portable_name(model)
    )
    return Rewrite(source, LAYOUTS[layout], packed, origin=origin)


def dequantize_checkpoint(model: str | Path, target: Path) -> None:
    """Writes a copy of `model` with its NVFP4, MXFP4 and FP8 weights in bf16, and the others as they are."""
    Rewrite(open_source(model, target)).write(target, "dequantize")


def open_source(model: str | Path, target: Path) -> Checkpoint:
    require_new(target, Path(model))  # Before a download that may take hours.
    source = Checkpoint.open(model)
    require_new(target, source.folder)
    return source


def choose_packed(source: Checkpoint, pack: Pack | None) -> set[str]:
    """What is packed stays packed. Without `pack`, what the source leaves unpacked on purpose stays so."""
    packed = {name for name in source.names if source.is_packed(name)}
    # But for a table's shards, which servers read only under a declaration that nibble does not write.
    packed -= {name for name in packed if SHARD.fullmatch(name)}
    linear = [
        name for name in source.names if is_linear(name, source.shape(name)) and _in_trunk(source, name)
    ]
    if source.spelling.conventions.transposed == "layers":
        raise Refusal(
            f"{source.folder} stores its layers transposed, as Conv1D, which no NVFP4 layout covers"
        )
    if pack is None:
        if packed:
            return packed
        pack = "experts" if any(map(is_routed, linear)) else "all"
        linear = [
            name
            for name in linear
            if not source.declaration.leaves_unpacked(module_of(source.weights[name].name))
        ]
    wanted = [name for name in linear if pack == "all" or is_routed(name)]
    packed |= {name for name in wanted if packs(name, source.shape(name), pack)}
    if left := [name for name in wanted if name not in packed]:
        cause = f"{left[0]} has width {source.shape(left[0])[1]}, which {BLOCK} does not divide"
        if pack == "experts" or not packed:
            raise Refusal(cause)
        notice(f"{len(left)} linear layers stay unquantized: {cause}")
    if not wanted:
        missing = "routed experts: try --pack all" if pack == "experts" else "linear layers to quantize"
        raise Refusal(f"{source.folder} has no {missing}")
    return packed


def _in_trunk(source: Checkpoint, name: str) -> bool:
    """False in a multi-token-prediction layer, which servers expect unpacked and NVIDIA leaves so.

    False in a vision tower too, even one that does not wrap the text model.
    """
    layer, depth = layer_of(name), source.text_config.get("num_hidden_layers")
    is_outside = f"{EMBED_TOKENS}.weight" in source and not name.startswith("model.")
    if is_outside or source.is_beside_text_model(name):
        return False
    return not name.startswith("mtp") and not (
        layer is not None and isinstance(depth, int) and layer >= depth
    )
