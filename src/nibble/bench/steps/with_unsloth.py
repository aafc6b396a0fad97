"""A peer of SFT: Unsloth, in bf16. Importing it rewrites transformers, so it gets a process of its own."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from nibble.bench.steps.with_transformers import build, nearest_lora, plain_config
from nibble.bench.steps.workload import Shape
from nibble.experiment.base.tokenizer import write_tokenizer
from nibble.system.files import write_json

SCRIPT = Path(__file__).with_name("unsloth_steps.py")
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_WARN_UNINITIALIZED": "0"}


def train(shape: Shape) -> dict[str, Any] | None:
    """Its micro-batch is the whole step, halved until it fits. None if not even one sequence does."""
    recipe, settings = shape.recipe, shape.setup.settings
    with TemporaryDirectory(prefix="nibble-bench-") as name:
        folder = Path(name)
        _write_model(folder / "model", shape)
        job = {
            "tokens": shape.tokens(recipe.sequences, recipe.length),
            "rank": settings.lora.rank,
            "targets": list(settings.lora.targets),
            "on_experts": settings.lora.experts != "none",
            "lr": settings.lr,
        }
        write_json(folder / "job.json", job)
        environment = os.environ | ENVIRONMENT
        if shape.setup.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        # With -P, the script's neighbour profile.py does not hide the standard library's.
        ended = subprocess.run(
            [sys.executable, "-P", SCRIPT], cwd=folder, env=environment, stdout=subprocess.DEVNULL
        )
        if not (result := folder / "result.json").exists():
            raise RuntimeError(f"its process ended with status {ended.returncode}")
        found = json.loads(result.read_bytes())
    if found and "error" in found:
        raise RuntimeError(found["error"])
    return found and found | {"lora": nearest_lora(shape), "version": version("unsloth")}


def _write_model(folder: Path, shape: Shape) -> None:
    """For a GPU it has one small weight, and transformers draws the others there, which spares the disk.

    On a CPU, Unsloth takes only a whole checkpoint.
    """
    if shape.setup.device == "cpu":
        build(shape).save_pretrained(folder)
    else:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain_config(shape)))
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        name, norm = [entry for entry in model.named_parameters() if entry[1].ndim == 1][-1]
        save_file({name: torch.ones(norm.shape, dtype=torch.bfloat16)}, folder / "model.safetensors")
    write_tokenizer(folder, [" 0"])
