"""An adapter made ready for a server: beside its base, or merged into it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from nibble.checkpoint.adapter import Adapter, load_adapter, save_adapter
from nibble.checkpoint.convert import choose_packed, open_source
from nibble.checkpoint.expert_factors import with_every_projection
from nibble.checkpoint.fingerprint import fingerprint
from nibble.checkpoint.folder import portable_name, require_new, unpacked_origin
from nibble.checkpoint.layouts import COMPRESSED_TENSORS, MODELOPT
from nibble.checkpoint.reader import Checkpoint
from nibble.checkpoint.rewrite import Rewrite
from nibble.errors import Refusal
from nibble.system.progress import notice


def export_adapter(
    model: str | Path, folder: Path, target: Path, consumer: Literal["peft", "sglang"] = "peft"
) -> Adapter:
    """Writes the adapter in `folder` as `consumer` loads it, and returns what was written."""
    adapter, source = _open(model, folder, target)
    adapter = replace(adapter, factors=with_every_projection(adapter.factors))
    # SGLang can share a factor, but only the one on the hidden side, and then in every layer.
    shares = [
        (len(b) if module.endswith("down_proj") else len(a)) == 1
        for module, (a, b) in adapter.factors.items()
        if a.ndim == 3
    ]
    if consumer == "sglang" and shares and source.declaration.method == COMPRESSED_TENSORS.name:
        notice(f"warning: SGLang has no expert LoRA for {model}; serve a copy made with --format modelopt")
    if consumer == "peft" or not all(shares):
        adapter = adapter.expanded()
    adapter = replace(adapter, base=_base_for(consumer, model, source, adapter), spelling=source.spelling)
    save_adapter(target, adapter, consumer)
    return adapter


def merge_adapter(
    model: str | Path, folder: Path, target: Path, into: Literal["bf16", "nvfp4"]
) -> dict[str, Any]:
    """Writes `model` with the update added, and returns the report of how much of it survived rounding."""
    return plan_merge(model, folder, target, into).write(target, "merge")


def plan_merge(model: str | Path, folder: Path, target: Path, into: Literal["bf16", "nvfp4"]) -> Rewrite:
    adapter, source = _open(model, folder, target)
    factors = {f"{module}.weight": pair for module, pair in adapter.one_by_one().items()}
    template = (adapter.template or {}).get("source")
    rewrite = Rewrite(source, factors=factors, factor_scale=adapter.alpha / adapter.rank, template=template)
    if into == "nvfp4":
        layout = next((weight.layout for weight in source.weights.values() if weight.layout), MODELOPT)
        rewrite = replace(rewrite, layout=layout, packed=choose_packed(source, None))
    return rewrite


def _base_for(consumer: str, model: str | Path, source: Checkpoint, adapter: Adapter) -> str:
    """A name that works from any folder. PEFT loads through transformers, which misreads NVFP4."""
    if consumer != "peft" or not _is_packed(source):
        return portable_name(model)
    for name in filter(None, (unpacked_origin(source.folder), adapter.base)):
        with suppress(Refusal, OSError):
            if Path(name).is_dir():
                other = Checkpoint.open(name)
                if _is_packed(other) or _fingerprint(other) != _fingerprint(source):
                    continue
            elif name != unpacked_origin(source.folder):
                continue  # Only a download could tell what it is.
            notice(f"transformers cannot load NVFP4, so the export names the unpacked {name} as its base.")
            return portable_name(name)
    notice(
        f"warning: transformers cannot load {model}, so the export names no base. Unpack it with "
        "`nibble dequantize`, and give that folder as --model."
    )
    return ""


def _is_packed(model: Checkpoint) -> bool:
    return any(map(model.is_packed, model.names))


def _fingerprint(model: Checkpoint) -> str:
    return fingerprint(model.read, model.text_config.get("num_hidden_layers", 0))


def _open(model: str | Path, folder: Path, target: Path) -> tuple[Adapter, Checkpoint]:
    """Refuses an adapter that does not fit the model, which a server would pass over in silence."""
    require_new(target, folder)
    adapter = load_adapter(folder)
    source = open_source(model, target)
    for module, (a, b) in adapter.one_by_one().items():
        name, shape = f"{module}.weight", (b.shape[0], a.shape[1])
        if name not in source:
            raise Refusal(f"{folder} adapts {module}, which {model} does not have")
        if source.shape(name) != shape:
            raise Refusal(
                f"{folder} adapts {module} as {list(shape)}, but {model} has {list(source.shape(name))}"
            )
    for module, (a, _) in adapter.expanded().factors.items():
        experts, _, projection = module.rpartition(".")
        if a.ndim == 3 and f"{experts}.{len(a)}.{projection}.weight" in source:
            raise Refusal(f"{folder} adapts {len(a)} experts in {module}, but {model} has more")
    adapter.require_base(lambda: _fingerprint(source))
    return adapter, source
