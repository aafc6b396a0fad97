"""Supervised fine-tuning: cross-entropy on the assistant's tokens and their stop token."""

from collections.abc import Sequence
from typing import Any

import torch

from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data import Chat
from nibble.data.template import Example, Template
from nibble.model.determinism import repeatable
from nibble.model.families import read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.load import load_model
from nibble.train.batches import micro_batches
from nibble.train.optimizer import Optimizer
from nibble.train.order import take
from nibble.train.run.folder import Run
from nibble.train.run.job import Job
from nibble.train.run.ownership import require_own
from nibble.train.settings import SftSettings
from nibble.train.sft.data import SftData


def train_sft(job: Job, chats: Sequence[Chat], settings: SftSettings) -> None:
    require_own(job, "sft")
    folder = locate(job.model)
    template = Template.from_settings(folder, settings)
    data = SftData(chats, template, settings, read_architecture(read_json(folder / CONFIG)).max_positions)
    settings = settings.lasting(len(data.chats), settings.batch_size)
    model = load_model(job.model, job.adapter, settings.model, settings.lora, settings.seed)
    inputs = {"the data": [(chat.messages, chat.tools, *["held out"] * chat.held_out) for chat in chats]}
    with Run("sft", job, settings, model, inputs, template, any(chat.mended for chat in chats)) as run:
        run.train(lambda step: sft_step(step, model, run.optimizer, data, settings))


def sft_step(
    step: int, model: LanguageModel, optimizer: Optimizer, data: SftData, settings: SftSettings
) -> dict[str, Any]:
    @torch.no_grad()
    def held_out_loss() -> float:
        return mean_loss(model, data.held_out, settings.micro_batch_tokens)

    before = {"held_out_loss_before": held_out_loss()} if data.held_out and step == 1 else {}
    chats = take(data.chats, (step - 1) * settings.batch_size, settings.batch_size, settings.seed)
    examples = [example for chat in chats for example in chat]
    loss = mean_loss(model, examples, settings.micro_batch_tokens)
    tokens = sum(len(example.prompt) + len(example.completion) - example.shared for example in examples)
    metrics = {"loss": loss, **optimizer.step(step, loss), **before, "tokens": tokens}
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
