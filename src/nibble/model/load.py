"""A model from a folder or a Hub name, with a new LoRA or a stored one."""

from collections.abc import Callable
from pathlib import Path

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import load_adapter
from nibble.model.families import read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.loading.placement import placed
from nibble.model.lora.adapters import apply_adapter, lora_of
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.system.progress import activity, notice


def load_model(
    model: str | Path,
    adapter: Path | None = None,
    settings: ModelSettings | None = None,
    lora: LoraSettings | None = None,
    seed: int = 0,
    rehearse: Callable[[LanguageModel], object] | None = None,
) -> LanguageModel:
    """With neither `adapter` nor `lora`, the bare base."""
    checkpoint = Checkpoint.open(model)
    Checkpoint.forget()
    architecture = read_architecture(checkpoint.config)
    stored = load_adapter(adapter).without_zeros() if adapter else None
    if stored:
        lora = lora_of(stored, architecture.name_targets(lora or LoraSettings()))
    elif lora:
        lora = architecture.complete_lora(lora)
    settings = placed(checkpoint, architecture, settings or ModelSettings(), lora)
    with activity("loading the weights"):
        loaded = LanguageModel(checkpoint, architecture, settings, lora, seed, rehearse)
    if (offload := loaded.offload) and offload.device.type == "cuda" and loaded.ranks.is_first:
        size = sum(tensor.nbytes for layer in offload.host.values() for tensor in layer.values())
        factors = sum(tensor.nbytes for layer in offload.factors.values() for tensor in layer.values())
        notice(
            f"The experts of {len(offload.layers)} of {len(architecture.sparse_layers)} layers stay in host "
            f"memory, and take {size / 1e9:.3g} GB of it. They cross to the GPU in "
            f"{offload.seconds_a_pass():.2g} s, and a step of training takes them across twice."
            + f" Their LoRA goes with them: {factors / 1e9:.3g} GB, and four times that to train."
            * bool(factors)
        )
    loaded.spelling = checkpoint.spelling
    if stored:
        apply_adapter(loaded, stored)
    return loaded
