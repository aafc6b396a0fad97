"""The peer of a step of RL: TRL's GRPO, over the model and the LoRA of `with_transformers`."""

import time
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from nibble.bench.peers.with_trl import CHECKPOINTING
from nibble.bench.steps import rl
from nibble.bench.steps.with_transformers import build, if_it_fits, nearest_lora, with_lora
from nibble.bench.steps.workload import GROUP, PROMPT_TOKENS, Shape
from nibble.memory.fit import room_here
from nibble.memory.planner import plan
from nibble.train.settings import RlSettings

SHARE_FOR_THE_CACHE = 0.3
"""Of the room beside the weights. Reading all prompts at once takes more than the cache does."""


def time_grpo(shape: Shape) -> dict[str, Any]:
    """One step. Its prompts are halved until their cache fits. One that still does not fit has no times."""
    settings, setup = RlSettings.parse(rl.SETTINGS), shape.setup
    length, groups = PROMPT_TOKENS + settings.max_tokens, settings.groups
    widths = sum(layout.width for layout in setup.architecture.cache(1, length).values())
    room = room_here(setup.device) - plan(replace(setup, packed=frozenset())).weights
    while groups > 1 and groups * GROUP * length * widths * setup.value_bytes > SHARE_FOR_THE_CACHE * room:
        groups //= 2
    with TemporaryDirectory(prefix="nibble-bench-") as folder:
        times = if_it_fits(partial(_step, shape, groups, settings.max_tokens, Path(folder))) or {}
    sizes = {"samples": groups * GROUP, "max_tokens": settings.max_tokens}
    return {"version": version("trl"), "lora": nearest_lora(shape), **sizes, **times}


def _step(shape: Shape, groups: int, tokens: int, folder: Path) -> dict[str, float]:
    prompts = rl.tokenizer_and_prompts(folder, shape)
    recompute: dict[str, Any] = {CHECKPOINTING: True}
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=1,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=groups,
        num_generations=GROUP,
        max_completion_length=tokens,
        generation_kwargs={"min_new_tokens": tokens},
        beta=0.0,
        router_aux_loss_coef=0.0,
        optim="adamw_torch_fused",
        use_cpu=shape.setup.device == "cpu",
        bf16=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **recompute,
    )
    moments = []

    def sevens(completions: list[Any], **_: Any) -> list[float | None]:
        moments.append(time.perf_counter())
        return [messages[0]["content"].count("7") / 100 for messages in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

    trainer = GRPOTrainer(
        with_lora(build(shape), shape),
        sevens,
        config,
        Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in prompts]),
        processing_class=AutoTokenizer.from_pretrained(folder),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()  # It ends by reading the loss, so the GPU is done.
    (began, sampled), ended = moments, time.perf_counter()
    return {"sampling_seconds": round(sampled - began, 1), "seconds": round(ended - began, 1)}
