"""TRL's side: `GRPOTrainer` and `SFTTrainer` over a PEFT model, with nothing logged or saved."""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from transformers.utils import logging
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from nibble.bench.peers.workload import LR, TARGETS, Stopwatch, Workload, reward

# transformers 5.23 renamed it.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(SFTConfig, "activation_checkpointing") else "gradient_checkpointing"
)


def grpo(work: Workload, options: frozenset[str]) -> dict[str, Any]:
    watch = Stopwatch(work.device)
    rows = [{"prompt": messages[:-1]} for messages in work.conversations(work.groups * (work.steps + 1))]
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            **_settings(work, options, folder),
            per_device_train_batch_size=work.groups * work.group_size,
            num_generations=work.group_size,
            max_completion_length=work.completion_tokens,
            generation_kwargs={"min_new_tokens": work.completion_tokens},
            cache_implementation="static" if "static-cache" in options else None,
            use_transformers_continuous_batching="continuous-batching" in options,
            beta=0.0,
            loss_type="grpo",
        )
        return _train(GRPOTrainer(reward_funcs=reward, args=config, **_parts(work, options, rows)), watch)


def sft(work: Workload, options: frozenset[str]) -> dict[str, Any]:
    watch = Stopwatch(work.device)
    conversations = work.conversations(work.chats * (work.steps + 1))
    rows = [{"prompt": messages[:-1], "completion": messages[-1:]} for messages in conversations]
    with TemporaryDirectory() as folder:
        config = SFTConfig(
            **_settings(work, options, folder), per_device_train_batch_size=work.chats, max_length=None
        )
        return _train(SFTTrainer(args=config, **_parts(work, options, rows)), watch)


def _settings(work: Workload, options: frozenset[str], folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "max_steps": work.steps + 1,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "use_cpu": work.device == "cpu",
        "bf16": "autocast" in options,
        CHECKPOINTING: work.recompute,
        "router_aux_loss_coef": 0.0,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _parts(work: Workload, options: frozenset[str], rows: list[dict[str, Any]]) -> dict[str, Any]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    disable_progress_bars()
    experts = {"experts_implementation": "eager"} if "eager-experts" in options else {}
    dtype = torch.bfloat16 if work.dtype == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype, **experts)
    lora = LoraConfig(r=work.rank, lora_alpha=work.rank, target_modules=list(TARGETS), task_type="CAUSAL_LM")
    return {
        "model": get_peft_model(model, lora, autocast_adapter_dtype="bf16-lora" not in options),
        "processing_class": AutoTokenizer.from_pretrained(work.model),
        "train_dataset": Dataset.from_list(rows),
    }


def _train(trainer: Any, watch: Stopwatch) -> dict[str, Any]:
    class Laps(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.lap()

    trainer.add_callback(Laps())
    trainer.remove_callback(PrinterCallback)
    result = trainer.train()
    return watch.figures() | {
        "tokens_a_step": trainer.state.log_history[-1]["num_tokens"] / result.global_step,
        "lora_values": trainer.model.get_nb_trainable_parameters()[0],
        **({"mean_loss": result.training_loss} if isinstance(trainer, SFTTrainer) else {}),
    }
