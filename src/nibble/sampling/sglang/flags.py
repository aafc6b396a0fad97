"""SGLang's command line, and what it cannot serve. A slow test gives these flags to its own parser."""

from pathlib import Path

import torch

from nibble.checkpoint import for_sglang
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.model.settings import LoraSettings
from nibble.sampling.sglang.settings import SglangSettings

VERSION = for_sglang.VERSION
EXPERT_LORA_MAJORS = (9, 10)
"""Of the compute capabilities for which `triton_v2` has expert kernels."""


def server_flags(model: Path, lora: LoraSettings, settings: SglangSettings) -> list[str]:
    lora, targets, has_experts = served_lora(model, lora)
    expert_lora = has_experts and for_sglang.wraps_experts(targets)
    if obstacle := for_sglang.obstacle(model, expert_lora):
        raise Refusal(obstacle)
    if expert_lora:
        _require_expert_kernels(settings)
    tp = settings.tp or len(settings.cards) or torch.cuda.device_count() or 1
    return [
        *("--model-path", str(model.resolve()), "--tp-size", str(tp)),
        *("--enable-lora", "--max-lora-rank", str(lora.rank), "--lora-target-modules", *targets),
        *("--max-device-loras", "2"),  # One slot is the base's.
        *(["--experts-shared-outer-loras"] if expert_lora and lora.experts == "shared-outer" else []),
        *(["--enable-return-routed-experts"] if has_experts else []),
        *for_sglang.base_flags(model, has_experts, expert_lora),
    ]


def served_lora(model: Path, lora: LoraSettings) -> tuple[LoraSettings, list[str], bool]:
    """The LoRA that a run would train, SGLang's names for its targets, and whether the model has experts."""
    config = read_json(model / CONFIG)
    architecture = read_architecture(config)
    lora = architecture.complete_lora(lora)
    modules = architecture.lora_factors(lora)
    for_sglang.require_targets(modules, config)
    return lora, for_sglang.targets_of(modules), architecture.experts is not None


def _require_expert_kernels(settings: SglangSettings) -> None:
    """SGLang itself would fail only after it has loaded the weights."""
    if any(str(flag).startswith("--lora-backend") for flag in settings.flags):
        return
    for gpu in range(torch.cuda.device_count())[: None if settings.cards else settings.tp]:
        major, minor = torch.cuda.get_device_capability(gpu)
        if major not in EXPERT_LORA_MAJORS and (gpu in settings.cards or not settings.cards):
            raise Refusal(
                f"SGLang {VERSION} has LoRA for experts only on sm90 and sm100, such as H100 and B200, "
                f"and GPU {gpu} is sm{major}{minor}; leave out --sampler, and the embedded engine samples"
            )
