"""`nibble rl` as a user runs it, on a checkpoint of random weights in a temporary folder."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibble.bench.steps.random_model import write_model
from nibble.bench.steps.workload import GROUP, PROMPT_TOKENS, Shape
from nibble.errors import Refusal
from nibble.experiment.base.tokenizer import SPECIAL_TOKENS, write_tokenizer
from nibble.memory.fit import room_here, with_choices
from nibble.memory.planner import GB, plan
from nibble.settings import flatten
from nibble.train.settings import RlSettings

SETTINGS: dict[str, Any] = {
    "steps": 3,
    "groups": 32,
    "group_size": GROUP,
    "max_tokens": 512,
    "max_step_kl": None,
}
REWARD = 'def sevens(completions, **_):\n    return [text.count("7") / 100 for text in completions]\n'
LOGGED = ("step", "completion_tokens", "logprob_gap", "peak_gb")


def time_rl(shape: Shape) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="nibble-bench-") as name:
        folder = Path(name)
        write_model(folder / "model", shape)
        torch.cuda.empty_cache()
        (folder / "reward.py").write_text(REWARD)
        rows = [
            json.dumps({"prompt": text}) + "\n" for text in tokenizer_and_prompts(folder / "model", shape)
        ]
        (folder / "prompts.jsonl").write_text("".join(rows))
        return _run(shape, shape.recipe.settings | SETTINGS, folder)


def write_words(folder: Path, shape: Shape) -> list[str]:
    """Writes a tokenizer that fills the vocabulary, and returns its words. Each is one token."""
    words = [f" {n}" for n in range(shape.setup.architecture.vocabulary - 256 - len(SPECIAL_TOKENS))]
    write_tokenizer(folder, ["".join(words)])
    return words


def tokenizer_and_prompts(folder: Path, shape: Shape) -> list[str]:
    """The chat template adds two tokens to a prompt."""
    words = write_words(folder, shape)
    rows = shape.tokens(4 * SETTINGS["groups"], PROMPT_TOKENS - 2)
    return ["".join(words[number % len(words)] for number in row) for row in rows]


def _run(shape: Shape, values: dict[str, Any], folder: Path) -> dict[str, Any]:
    arguments = ["rl", "--model=model", "--task=reward.py:sevens", "--data=prompts.jsonl", "--out=out"]
    arguments += [f"--set={key}={'null' if value is None else value}" for key, value in flatten(values)]
    command = [sys.executable, "-m", "nibble", *arguments]
    if subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL).returncode:
        raise Refusal(f"`nibble rl` failed at the shape {shape.name}")
    log = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    ran_with = json.loads((folder / "out/run.json").read_bytes())["settings"]
    settings = RlSettings.parse(
        values | {key: ran_with[key] for key in ("micro_batch_tokens", "model", "lora")}
    )
    tokens = settings.micro_batch_tokens
    setup = replace(shape.setup, settings=settings, tokens=tokens, prompt_tokens=PROMPT_TOKENS)
    planned = plan(setup := with_choices(setup, room_here(setup.device)))
    return {
        "command": " ".join(["nibble", *arguments]),
        "micro_batch_tokens": tokens,
        "recomputed_layers": setup.recomputed_layers,
        "planned_peak_gb": round(planned.peak / GB, 2),
        "steps": [{k: v for k, v in line.items() if k in LOGGED or k.endswith("seconds")} for line in log],
    }
