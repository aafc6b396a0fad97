"""SGLang's command line, and what it cannot serve. A slow test gives these flags to its own parser."""

import json
from pathlib import Path
from typing import Any

import torch

from nibble.checkpoint.folder import CONFIG, read_json
from nibble.checkpoint.layouts import COMPRESSED_TENSORS, MODELOPT, read_declaration
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.model.settings import ALL_LINEAR, LoraSettings
from nibble.sampling.sglang.settings import SglangSettings

VERSION = "1.0.1"
"""The one that environments/sglang locks, and that the tests run."""
MLP = frozenset({"gate_proj", "up_proj", "down_proj"})
IMPLIED = {"glm_moe_dsa": {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}}
"""Keys of config.json that SGLang needs. A release has them, but transformers does not write them."""


def server_flags(model: Path, lora: LoraSettings, settings: SglangSettings) -> list[str]:
    if lora.targets == (ALL_LINEAR,):
        lora = read_architecture(read_json(model / CONFIG)).name_targets(lora)
    check_targets(lora)
    tp = settings.tp or len(settings.cards) or torch.cuda.device_count() or 1
    flags = [
        *("--model-path", str(model.resolve()), "--tp-size", str(tp)),
        # The trainer's arithmetic. Left alone, a checkpoint could ask for a cache in FP8.
        *("--dtype", "bfloat16", "--kv-cache-dtype", "bfloat16"),
        *("--enable-lora", "--max-lora-rank", str(lora.rank), "--lora-target-modules", *lora.targets),
        *("--max-device-loras", "2"),  # One slot is the base's.
        *("--lora-backend", "triton_v2", "--moe-a2a-backend", "none"),
        "--disable-shared-experts-fusion",  # Fused, the shared expert would lose its own LoRA.
        "--enable-return-routed-experts",
    ]
    if lora.experts == "shared-outer":
        flags.append("--experts-shared-outer-loras")
    config = read_json(model / CONFIG)
    implied = IMPLIED.get(config.get("model_type", ""), {})
    if missing := {key: value for key, value in implied.items() if key not in config}:
        flags += ["--json-model-override-args", json.dumps(missing)]
    if _is_nvfp4(model, config):  # Marlin is W4A16 on Hopper and Blackwell alike, and keeps CUDA graphs.
        flags += ["--quantization", "modelopt_fp4", "--moe-runner-backend", "lora_marlin"]
    return flags


def check_targets(lora: LoraSettings) -> None:
    if 0 < len(MLP & set(lora.targets)) < len(MLP):
        raise Refusal("SGLang adapts gate_proj, up_proj and down_proj together; lora.targets has only some")


def _is_nvfp4(model: Path, config: dict[str, Any]) -> bool:
    declaration = read_declaration(model, config)
    remedy = "make the base with `nibble quantize --format modelopt --pack experts`"
    if declaration.method == COMPRESSED_TENSORS.name:
        raise Refusal(f"SGLang has no LoRA for NVFP4 experts in compressed-tensors, as in {model}; {remedy}")
    if declaration.method != MODELOPT.name:
        return False
    if config.get("kv_lora_rank") and not declaration.leaves_unpacked("model.layers.0.self_attn.kv_b_proj"):
        raise Refusal(f"SGLang reads kv_b_proj as unpacked, and {model} has it packed; {remedy}")
    return True
