"""A step of SFT, optimizer included."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from nibble.bench.steps.workload import Shape, seconds
from nibble.data.template import Example
from nibble.memory.lone_rank import steered
from nibble.model.language_model import LanguageModel
from nibble.train.optimizer import Optimizer
from nibble.train.sft.loop import mean_loss

ROUNDS = 2


def measure(model: LanguageModel, shape: Shape) -> dict[str, Any]:
    settings, recipe = shape.setup.settings, shape.recipe
    optimizer, drawn = (
        Optimizer(model, settings),
        shape.tokens(recipe.sequences * model.ranks.dp, recipe.length),
    )
    examples = [Example([number], tokens) for number, tokens in enumerate(drawn)]
    # Absent peers only repeat this rank's tokens, so there the experts' load is dealt, a sequence at a time.
    is_rank = model.ranks.size > 1
    budget = recipe.length if is_rank else settings.micro_batch_tokens
    with steered(model, replace(shape.setup, tokens=budget)) if is_rank else nullcontext():
        found = timed(lambda: optimizer.step(1, mean_loss(model, examples, budget)), shape)
    return {"sequences": recipe.sequences, "length": recipe.length, **found, "peers": {}}


def timed(step: Callable[[], object], shape: Shape) -> dict[str, Any]:
    if on_card := shape.setup.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    step()
    median = statistics.median(seconds(step) for _ in range(ROUNDS))
    return {
        "tokens_per_second": round(shape.recipe.sequences * shape.recipe.length / median),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2) if on_card else None,
    }
