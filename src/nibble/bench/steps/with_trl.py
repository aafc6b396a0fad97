"""The peer of a step of RL: TRL's GRPO, over the model and the LoRA of `with_transformers`."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from nibble.bench.peers.with_trl import CHECKPOINTING
from nibble.bench.steps.with_transformers import build, with_lora
from nibble.bench.steps.workload import PROMPT_TOKENS, Shape
from nibble.memory.fit import room_here
from nibble.train.settings import RlSettings

SHARE_FOR_THE_CACHE = 0.5
"""Of the room beside the weights. Reading all prompts at once takes about as much again."""


def time_grpo(shape: Shape, settings: RlSettings, folder: Path, prompts: Sequence[str]) -> dict[str, Any]:
    """One step, of as many samples as nibble's. They are shortened by halves until their cache fits."""
    model, setup, samples = with_lora(build(shape), shape), shape.setup, settings.groups * settings.group_size
    layouts = setup.architecture.cache(1, PROMPT_TOKENS + settings.max_tokens).values()
    position = samples * setup.value_bytes * sum(layout.width for layout in layouts)
    room, tokens = room_here(setup.device) - model.get_memory_footprint(), settings.max_tokens
    while tokens > 1 and position * (PROMPT_TOKENS + tokens) > SHARE_FOR_THE_CACHE * room:
        tokens //= 2
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=1,
        per_device_train_batch_size=settings.group_size,
        gradient_accumulation_steps=settings.groups,
        num_generations=settings.group_size,
        max_completion_length=tokens,
        generation_kwargs={"min_new_tokens": tokens},
        beta=0.0,
        router_aux_loss_coef=0.0,
        optim="adamw_torch_fused",
        use_cpu=setup.device == "cpu",
        bf16=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{CHECKPOINTING: True},
    )
    moments = []

    def sevens(completions: list[Any], **_: Any) -> list[float]:
        moments.append(time.perf_counter())
        return [messages[0]["content"].count("7") / 100 for messages in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

    trainer = GRPOTrainer(
        model,
        sevens,
        config,
        Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in prompts]),
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()  # It ends by reading the loss, so the card is done.
    (began, sampled), ended = moments, time.perf_counter()
    times = {"sampling_seconds": round(sampled - began, 1), "seconds": round(ended - began, 1)}
    return {"version": version("trl"), "samples": samples, "max_tokens": tokens, **times}
