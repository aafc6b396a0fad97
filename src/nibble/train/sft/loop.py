"""Supervised fine-tuning: cross-entropy on the assistant's tokens and their stop token."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data import Chat
from nibble.data.template import Example
from nibble.model.determinism import repeatable
from nibble.model.families import read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.load import load_model
from nibble.system.progress import activity
from nibble.train.batches import micro_batches
from nibble.train.budget import Budget, Plan
from nibble.train.optimizer import Optimizer
from nibble.train.order import take
from nibble.train.run.folder import Inputs, Run
from nibble.train.run.job import Job
from nibble.train.run.ownership import require_own
from nibble.train.settings import SftSettings
from nibble.train.sft.data import SftData
from nibble.train.template import training_template


def train_sft(job: Job, chats: Sequence[Chat], settings: SftSettings, plan: Plan | None = None) -> None:
    require_own(job, "sft", has_best=False, keeps_adapters=bool(settings.keep_every))
    template = training_template(folder := locate(job.model), settings, chats)
    positions = read_architecture(read_json(folder / CONFIG)).max_positions
    data = SftData(chats, template, settings, positions, plan.longest if plan else None)
    settings = settings.in_one_pass().lasting(len(data.chats), settings.batch_size)
    require_own(job, "sft", has_best := bool(data.held_out))
    if plan:
        plan.require_room(settings, data.longest)
    model = load_model(job.model, job.adapter, settings.model, settings.lora, settings.seed)
    inputs = Inputs({"the data": data.digest}, len(data.chats), template, data.is_plain)

    def take_step(step: int) -> dict[str, Any]:
        metrics = sft_step(step, run.budget, run.optimizer, data, settings)
        least = run.counters.get("best", {}).get("held_out_loss", math.inf)
        if (loss := metrics.get("held_out_loss", math.inf)) < least:
            run.keep_best({"step": step, "held_out_loss": loss})
        return metrics

    with Run("sft", job, settings, model, inputs, plan, has_best) as run:
        run.train(take_step)


def sft_step(
    step: int, budget: Budget, optimizer: Optimizer, data: SftData, settings: SftSettings
) -> dict[str, Any]:
    def loss_of(examples: Sequence[Example]) -> float:
        return budget.attempt(lambda: mean_loss(optimizer.model, examples, budget.tokens))

    @torch.no_grad()
    def held_out_loss() -> float:
        with activity("evaluating on the held-out chats"):
            return loss_of(data.held_out)

    before = {"held_out_loss_before": held_out_loss()} if data.held_out and step == 1 else {}
    chats = take(data.chats, (step - 1) * settings.batch_size, settings.batch_size, settings.seed)
    loss = loss_of(examples := [example for chat in chats for example in chat])
    tokens = sum(len(example.prompt) + len(example.completion) - example.shared for example in examples)
    metrics = {"loss": loss, **optimizer.step(step, loss), **before, "tokens": tokens}
    metrics["epoch"] = step * settings.batch_size / len(data.chats)
    if data.held_out and (step in (1, settings.steps) or step % settings.evaluate_every == 0):
        metrics["held_out_loss"] = held_out_loss()
    return metrics


def mean_loss(model: LanguageModel, examples: Sequence[Example], budget: int) -> float:
    """Over all trained tokens. Where gradients are enabled, it accumulates them too."""
    tokens, total = sum(example.trained for example in examples), torch.zeros((), device=model.ranks.device)
    with repeatable(model.settings):
        for batch in micro_batches(model, examples, budget):
            loss = -batch.score(entropy=False)[0].sum() / tokens
            if torch.is_grad_enabled():
                loss.backward()
            total += loss.detach()
            del loss  # The host takes its graph apart while the card still works.
    return float(model.ranks.total(total)) / model.ranks.tp
