"""What SGLang 1.0.1 needs of an adapter and its base. Slow tests give both to its own loaders."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from nibble.checkpoint.adapter import Adapter
from nibble.checkpoint.conventions import conventions_of
from nibble.checkpoint.expert_factors import PROJECTIONS, with_every_projection
from nibble.checkpoint.folder import CONFIG, read_json, text_config_of
from nibble.checkpoint.layouts import COMPRESSED_TENSORS, MODELOPT, MXFP4, read_declaration
from nibble.checkpoint.names import is_routed
from nibble.checkpoint.spelling import TRUNKS
from nibble.errors import Refusal

VERSION = "1.0.1"
"""The one that environments/sglang locks, and that the tests run."""
TOGETHER = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z"),
)
"""SGLang runs each as one matrix. Given only a part, it fails or drops that part."""
DELTA_NET = frozenset({"in_proj_qkv", "in_proj_z", "out_proj"})
_KNOWN = {
    *(name for group in TOGETHER for name in group),
    *("o_proj", "q_b_proj", "kv_b_proj", "down_proj", "out_proj", "wq_b", "wk", "weights_proj"),
    *("lm_head", "embed_tokens"),
}


def require_targets(modules: Collection[str], config: dict[str, Any]) -> None:
    """Refuses modules of this model that SGLang cannot adapt."""
    text, only = text_config_of(config), conventions_of(config).sglang_targets
    if not (known := set(_KNOWN if only is None else only)):
        raise Refusal(f"SGLang {VERSION} has no LoRA for {config['model_type']}; export with --merge")
    if text.get("kv_lora_rank") and not text.get("q_lora_rank"):  # It adapts these only once they are fused.
        known -= {"q_proj", "kv_a_proj_with_mqa"}
    if unknown := sorted(_leaves(modules) - known):
        raise Refusal(
            f"SGLang {VERSION} has no LoRA for {', '.join(unknown)} in {config.get('model_type')}; "
            "leave that out of lora.targets, or export with --merge or --for vllm"
        )


def arrange(adapter: Adapter, shape_of: Callable[[str], tuple[int, ...]]) -> Adapter:
    """The same update, under the names that SGLang looks for. `shape_of` gives a module's [out, in]."""
    factors = with_every_projection(adapter.factors)
    for module, (a, b) in adapter.factors.items():
        parent, _, leaf = module.rpartition(".")
        for other in next((group for group in TOGETHER if leaf in group), ()):
            if (name := f"{parent}.{other}") not in factors:
                factors[name] = a.new_zeros(a.shape), b.new_zeros(shape_of(name)[0], adapter.rank)
    for parent in [module.removesuffix(".in_proj_z") for module in factors if module.endswith(".in_proj_z")]:
        (a, b), values = factors.pop(f"{parent}.in_proj_qkv"), len(factors[f"{parent}.in_proj_z"][1])
        parts: tuple[Tensor, ...] = b.split([keys := (len(b) - values) // 2, keys, values])
        factors |= {f"{parent}.in_proj_{name}": (a, part) for name, part in zip("qkv", parts, strict=True)}
    return replace(adapter, factors=factors)


def targets_of(modules: Collection[str]) -> list[str]:
    """For `--lora-target-modules`, which has no name for a delta net's projections."""
    leaves = _leaves(modules) | (set(PROJECTIONS) if any(map(is_routed, modules)) else set())
    if leaves & DELTA_NET:
        return ["all"]
    return [name for name in PROJECTIONS if name in leaves] + sorted(leaves - {*PROJECTIONS})


def wraps_experts(targets: Collection[str]) -> bool:
    """Whether a MoE's experts run in the LoRA kernels. That goes by the targets, and not by the tensors."""
    return "all" in targets or ("down_proj" in targets and not {"gate_proj", "up_proj"}.isdisjoint(targets))


def obstacle(model: Path, expert_lora: bool) -> str | None:
    """Why SGLang cannot serve this base, if it cannot."""
    config = read_json(model / CONFIG)
    stated, text, family = read_declaration(model, config), text_config_of(config), conventions_of(config)
    remedy = "make the base with `nibble quantize --format modelopt --pack experts`"
    if family.interleaved and stated.method and (expert_lora or stated.method != MXFP4.name):
        lack = "no LoRA for quantized experts" if stated.method == MXFP4.name else "only MXFP4 and bf16"
        return f"SGLang has {lack} in {config['model_type']}, as in {model}; dequantize it"
    if expert_lora and stated.method == COMPRESSED_TENSORS.name and stated.fp4:
        return f"SGLang has no LoRA for NVFP4 experts in compressed-tensors, as in {model}; {remedy}"
    if expert_lora and stated.method == MODELOPT.name and stated.fp8 and not stated.fp4:
        return f"SGLang has no LoRA for FP8 experts from ModelOpt, as in {model}; {remedy}"
    if expert_lora and stated.method == MODELOPT.name and not family.sglang_packed_experts:
        return f"SGLang ignores a LoRA on this family's quantized experts, as in {model}; dequantize it"
    # With no weights at hand the trunk's name is unknown. A config lists what is packed, or else what is not.
    packed = [stated.packs(f"{trunk}.layers.0.self_attn.kv_b_proj") for trunk in TRUNKS]
    if text is config:
        packed = packed[:1]
    if text.get("kv_lora_rank") and (any(packed) if stated.targets else all(packed)):
        return f"SGLang reads kv_b_proj as unquantized, and {model} has it quantized; {remedy}"
    return None


def base_flags(
    model: Path, has_experts: bool, expert_lora: bool, overrides: Mapping[str, Any] | None = None
) -> list[str]:
    """Those with which SGLang computes as the trainer does. `overrides` are for config.json."""
    config = read_json(model / CONFIG)
    stated = read_declaration(model, config)
    # Left alone, a checkpoint could ask for a cache in FP8.
    flags = ["--dtype", "bfloat16", "--kv-cache-dtype", "bfloat16", "--lora-backend", "triton_v2"]
    if has_experts:  # Fused, the shared expert would lose its own LoRA.
        flags += ["--moe-a2a-backend", "none", "--disable-shared-experts-fusion"]
    if stated.method == MODELOPT.name and stated.fp4 and not stated.targets:  # It tells the others by itself.
        flags += ["--quantization", "modelopt_fp4"]
    # Marlin keeps activations in bf16 on Hopper and Blackwell alike, and keeps CUDA graphs.
    if expert_lora and (stated.fp4 or stated.fp8):
        flags += ["--moe-runner-backend", "lora_marlin"]
    elif has_experts and stated.fp4:
        flags += ["--moe-runner-backend", "marlin"]
    implied = conventions_of(config).sglang_config
    if changes := {key: value for key, value in implied.items() if key not in config} | dict(overrides or {}):
        flags += ["--json-model-override-args", json.dumps(changes)]
    return flags


def _leaves(modules: Collection[str]) -> set[str]:
    return {module.rpartition(".")[2] for module in modules}
