"""An adapter made ready for a server: beside its base, or merged into it."""

import math
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from nibble.checkpoint import for_sglang, for_vllm
from nibble.checkpoint.adapter import Adapter, Consumer, load_adapter, save_adapter
from nibble.checkpoint.chat_files import ChatFiles
from nibble.checkpoint.convert import choose_packed, open_source
from nibble.checkpoint.expert_factors import with_every_projection
from nibble.checkpoint.fingerprint import fingerprint
from nibble.checkpoint.folder import portable_name, require_new, unpacked_origin
from nibble.checkpoint.layouts import LAYOUTS, MODELOPT, MXFP4
from nibble.checkpoint.model_card import CARD, experts_in_sglang, launch_command, model_card, request
from nibble.checkpoint.names import TABLES
from nibble.checkpoint.reader import Checkpoint
from nibble.checkpoint.rewrite import Rewrite
from nibble.checkpoint.run_inputs import base_of
from nibble.checkpoint.tables import require_copy, untied
from nibble.errors import Refusal
from nibble.system.files import atomic_path, write_text
from nibble.system.progress import notice

Precision = Literal["bf16", "fp32", "nvfp4"]


def export_adapter(
    model: str | Path | None,
    folder: Path,
    target: Path,
    consumer: Consumer = "peft",
    keep_shared: bool = False,
) -> Adapter:
    """Writes the adapter in `folder` as `consumer` loads it, and returns what was written.

    Each expert gets a copy of a shared factor, which is right however a server was started.
    """
    if keep_shared and consumer != "sglang":
        raise Refusal("only SGLang loads factors that experts share; --keep-shared needs --for sglang")
    model, adapter, source = _open(model, folder, target)
    adapter = replace(adapter, factors=with_every_projection(adapter.factors), spelling=source.spelling)
    # SGLang can share a factor, but only the one on the hidden side, and then in every layer.
    shares = [
        (len(b) if module.endswith("down_proj") else len(a)) == 1
        for module, (a, b) in adapter.factors.items()
        if a.ndim == 3
    ]
    if not (keep_shared and all(shares)):
        adapter = adapter.expanded()
    obstacle = None  # In the base. The adapter is right all the same, and fits another copy of it.
    if consumer == "sglang":
        for_sglang.require_targets(adapter.factors, source.config)
        adapter = for_sglang.arrange(adapter, lambda module: source.shape(f"{module}.weight"))
        obstacle = for_sglang.obstacle(source.folder, experts_in_sglang(adapter, source)[1])
    elif consumer == "vllm":
        for_vllm.require_targets(adapter, source)
        obstacle = for_vllm.obstacle(source)
    if consumer != "peft" and source.packed_stacks:
        obstacle = (
            f"servers misread the quantized stacks of {model}; `nibble quantize` makes a copy that they read"
        )
    adapter = replace(adapter, base=_base_for(consumer, model, source, adapter))
    chat = ChatFiles.of(source.folder, folder)
    card = model_card(consumer, adapter, source, target, chat, obstacle)
    with atomic_path(target) as draft:
        save_adapter(draft, adapter, consumer)
        write_text(draft / CARD, card)
        if chat:
            chat.write(draft)
    if obstacle:
        notice(f"warning: {obstacle}")
    elif consumer != "peft":
        command = shlex.join(launch_command(consumer, adapter, source, target, chat))
        notice(f"Serve it with\n  {command}\nand name the adapter in each request:\n  {request(consumer)}")
    elif chat and chat.new_stops:
        notice(f"PEFT takes its stop tokens from the base, which lacks the trained one: see {target / CARD}.")
    return adapter


def merge_adapter(model: str | Path | None, folder: Path, target: Path, into: Precision) -> dict[str, Any]:
    """Writes `model` with the update added, and returns the report of how much of it survived rounding."""
    return plan_merge(model, folder, target, into).write(target, "merge")


def plan_merge(model: str | Path | None, folder: Path, target: Path, into: Precision) -> Rewrite:
    _, adapter, source = _open(model, folder, target)
    if adapter.factors.keys() & TABLES:  # Their updates differ, so they cannot stay one matrix.
        source = untied(source)
    factors = {f"{module}.weight": pair for module, pair in adapter.one_by_one().items()}
    chat = ChatFiles.of(source.folder, folder)
    rewrite = Rewrite(source, factors=factors, factor_scale=adapter.alpha / adapter.rank, chat=chat)
    if into == "nvfp4":
        layout = next((w.layout for w in source.weights.values() if w.layout in LAYOUTS.values()), MODELOPT)
        return replace(rewrite, layout=layout, packed=choose_packed(source, None))
    if into == "fp32":
        return replace(rewrite, dtype=torch.float32)
    return replace(rewrite, rounding="stochastic", seed=0)


def _base_for(consumer: str, model: str | Path, source: Checkpoint, adapter: Adapter) -> str:
    """A name that works from any folder. PEFT loads through transformers, which misreads NVFP4."""
    if consumer != "peft" or source.declaration.method == MXFP4.name or not _is_packed(source):
        return portable_name(model)
    for name in filter(None, (unpacked_origin(source.folder), adapter.base)):
        with suppress(Refusal, OSError):
            if Path(name).is_dir():
                other = Checkpoint.open(name)
                if _is_packed(other) or _fingerprint(other) != _fingerprint(source):
                    continue
            elif name != unpacked_origin(source.folder):
                continue  # Only a download could tell what it is.
            notice(f"transformers cannot load NVFP4, so the export names the unquantized {name} as its base.")
            return portable_name(name)
    notice(
        f"warning: transformers cannot load {model}, so the export names no base. Convert it with "
        "`nibble dequantize`, and give that folder as --model."
    )
    return ""


def _is_packed(model: Checkpoint) -> bool:
    return any(map(model.is_packed, model.names))


def _fingerprint(model: Checkpoint) -> str:
    return fingerprint(model.read, model.names, model.text_config.get("num_hidden_layers", math.inf))


def _open(model: str | Path | None, folder: Path, target: Path) -> tuple[str | Path, Adapter, Checkpoint]:
    """Refuses an adapter that does not fit the model, which a server would pass over in silence."""
    require_new(target, folder)
    adapter = load_adapter(folder)
    if model is None:
        notice(f"The adapter's base is {(model := base_of(folder))}.")
    source = open_source(model, target)
    adapter = adapter.on_base(source.spelling)
    apart = untied(source)
    for module, (a, b) in adapter.one_by_one().items():
        name, shape = f"{module}.weight", (b.shape[0], a.shape[1])
        if name not in apart:
            raise Refusal(f"{folder} adapts {module}, which {model} does not have")
        if apart.shape(name) != shape:
            raise Refusal(
                f"{folder} adapts {module} as {list(shape)}, but {model} has {list(apart.shape(name))}"
            )
        if (copy := adapter.copies.get(module)) and not apart.weights[name].block_scales:
            require_copy(copy, apart.read(name))  # type: ignore[arg-type]
    for module, (a, _) in adapter.expanded().factors.items():
        experts, _, projection = module.rpartition(".")
        if a.ndim == 3 and f"{experts}.{len(a)}.{projection}.weight" in source:
            raise Refusal(f"{folder} adapts {len(a)} experts in {module}, but {model} has more")
    adapter.require_base(lambda: _fingerprint(source))
    return model, adapter, source
