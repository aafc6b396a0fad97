"""The peer: the same shape in transformers, unpacked. It samples with no LoRA, and trains with PEFT's."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nibble.bench.steps.sampling import FLAT_TEMPERATURE, louder
from nibble.bench.steps.training import timed
from nibble.bench.steps.workload import GROUP, PROMPT_TOKENS, Shape, seconds

SHORT, LONG = 2, 10


def can_train(shape: Shape) -> bool:
    """On a GPU transformers takes flash-linear-attention's kernels, even where they have no backward."""
    setup = shape.setup
    is_barred = setup.device == "cuda" and setup.architecture.state(1) and _lacks_gated_backward()
    return bool(find_spec("peft")) and not is_barred


def _lacks_gated_backward() -> bool:
    """Triton before 3.7.1 compiles it wrongly for Hopper, so the library refuses to run it."""
    if not find_spec("fla"):
        return False
    from fla import utils

    return utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1


def if_it_fits(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except torch.OutOfMemoryError:
        return None


def plain_config(shape: Shape) -> dict[str, Any]:
    return {key: value for key, value in shape.config.items() if key != "quantization_config"}


def build(shape: Shape) -> Any:
    dtype = torch.bfloat16 if shape.setup.value_bytes == 2 else torch.float32
    with torch.device(shape.setup.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain_config(shape)), dtype=dtype)
    model.get_input_embeddings().weight.data.normal_()
    return model.eval()


def sample(model: Any, shape: Shape, rows: int) -> float:
    """Milliseconds a token."""
    ids = torch.tensor(shape.tokens(rows // GROUP, PROMPT_TOKENS), device=model.device).repeat_interleave(
        GROUP, 0
    )

    def generate(count: int) -> float:
        options = {
            "max_new_tokens": count,
            "min_new_tokens": count,
            "do_sample": True,
            "top_k": 0,
            "temperature": FLAT_TEMPERATURE,
            "pad_token_id": 0,
        }
        return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))

    with louder(model.get_input_embeddings().weight):
        generate(LONG)
        return round((generate(LONG) - generate(SHORT)) / (LONG - SHORT) * 1e3, 1)


def nearest_lora(shape: Shape) -> dict[str, Any]:
    """PEFT cannot share a factor between experts, so each gets a pair of the same rank."""
    return shape.lora | ({"experts": "each"} if shape.lora["experts"] == "shared-outer" else {})


def with_lora(model: Any, shape: Shape) -> Any:
    """transformers holds a layer's experts as two parameters, so gate and up share their factor A."""
    from peft import LoraConfig, get_peft_model

    lora = shape.setup.settings.lora
    factors = shape.setup.architecture.lora_factors(lora)
    routed = {name.rpartition(".")[2] for name, pair in factors.items() if pair[0].experts}
    dense = {name.rpartition(".")[2] for name, pair in factors.items() if not pair[0].experts}
    fused = [
        f"experts.{name}"
        for name in ("gate_up_proj", "up_proj", "down_proj")
        if any(target.removesuffix("_proj") in name for target in routed)
        if any(held.endswith(f"experts.{name}") for held, _ in model.named_parameters())
    ]
    config = LoraConfig(
        r=lora.rank,
        target_modules=sorted(dense),
        target_parameters=fused or None,
    )
    return get_peft_model(model, config, autocast_adapter_dtype=False)


def train(model: Any, shape: Shape) -> dict[str, Any]:
    """With recompute, without which it does not fit a GPU at the shapes that come with nibble."""
    settings, recipe = shape.setup.settings, shape.recipe
    # Within the versions that nibble takes, transformers gave this a new name, and deprecated the old one.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    tuned = with_lora(model, shape).train()
    adam = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], settings.lr, fused=True)
    tokens = torch.tensor(shape.tokens(recipe.sequences, recipe.length), device=model.device)

    size = min(max(settings.micro_batch_tokens // recipe.length, 1), recipe.sequences)

    def step() -> None:
        for ids in tokens.split(size):
            tuned(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()

    held = {"lora": nearest_lora(shape), "lora_parameters": tuned.get_nb_trainable_parameters()[0]}
    return timed(step, shape) | held | {"micro_batch_tokens": size * recipe.length}
