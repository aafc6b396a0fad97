"""Steps of Unsloth's trainer on `model/` and `job.json` in the working folder, timed into `result.json`.

It is a script, and imports nothing of nibble's, because Unsloth must be imported before transformers.
"""

import gc
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

FIRST_STEPS, ROUNDS = 3, 3
"""The first compile kernels and size buffers."""


def measure(job: dict[str, Any]) -> dict[str, Any] | None:
    from unsloth import FastModel  # isort: skip
    import torch

    sequences, length = len(job["tokens"]), len(job["tokens"][0])
    model, tokenizer = FastModel.from_pretrained(
        str(Path("model").resolve()), max_seq_length=length, load_in_4bit=False, load_in_16bit=True
    )
    model.get_input_embeddings().weight.data.normal_()
    model = FastModel.get_peft_model(
        model,
        r=job["rank"],
        target_modules=job["targets"],
        target_parameters=None if job["on_experts"] else [],
    )
    for size in (size for size in range(sequences, 0, -1) if sequences % size == 0):
        try:
            return _train(model, tokenizer, job, size)
        except torch.OutOfMemoryError:
            model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    return None


def _train(model: Any, tokenizer: Any, job: dict[str, Any], size: int) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    tokens, on_gpu, moments = job["tokens"], model.device.type == "cuda", []

    def note(*_: Any, **__: Any) -> None:
        if on_gpu:
            torch.cuda.synchronize()
        moments.append(time.perf_counter())

    class Clock(TrainerCallback):
        on_train_begin = on_step_end = note

    config = SFTConfig(
        output_dir="out",
        max_steps=FIRST_STEPS + ROUNDS,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=len(tokens) // size,
        max_length=len(tokens[0]),
        padding_free=False,  # No row is padded, and without FlashAttention this would cost a mask.
        learning_rate=job["lr"],
        optim="adamw_torch_fused",
        bf16=model.dtype == torch.bfloat16,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_dict({"input_ids": tokens * config.max_steps})
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, callbacks=[Clock()])
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    loss = trainer.train().training_loss
    times = [late - early for early, late in pairwise(moments)]
    return {
        "tokens_per_second": round(sum(map(len, tokens)) / statistics.median(times[FIRST_STEPS:])),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2) if on_gpu else None,
        "first_step_seconds": round(times[0], 1),
        "step_seconds": [round(seconds, 3) for seconds in times],
        "micro_batch_tokens": size * len(tokens[0]),
        "lora_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "mean_loss": loss,
    }


if __name__ == "__main__":
    result = Path("result.json")
    try:
        result.write_text(json.dumps(measure(json.loads(Path("job.json").read_bytes()))))
    except Exception as error:
        result.write_text(json.dumps({"error": f"{type(error).__name__}: {error}"}))
        raise
