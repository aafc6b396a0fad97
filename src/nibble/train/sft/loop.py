"""Supervised fine-tuning: cross-entropy on the assistant's tokens and their stop token."""

from collections.abc import Sequence
from typing import Any

from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data import Chat
from nibble.data.template import Example
from nibble.model.families import read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.load import load_model
from nibble.train.batches import MicroBatch, micro_batches
from nibble.train.budget import Budget, Plan
from nibble.train.optimizer import Optimizer
from nibble.train.run.folder import Inputs, Run
from nibble.train.run.job import Job
from nibble.train.run.ownership import require_own
from nibble.train.settings import SftSettings
from nibble.train.sft.data import SftData
from nibble.train.steps import batch_step
from nibble.train.template import training_template
from nibble.train.trainer import Share, Trainer, summed, trained_tokens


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
    with Run("sft", job, settings, model, inputs, plan, has_best) as run:
        run.train(lambda step: sft_step(step, run.budget, run.optimizer, data, settings))


def sft_step(
    step: int, budget: Budget, optimizer: Optimizer, data: SftData, settings: SftSettings
) -> dict[str, Any]:
    def measure(chats: Sequence[Sequence[Example]], _: int) -> dict[str, Any]:
        examples = [example for chat in chats for example in chat]
        [loss] = trainer.accumulate_over(
            lambda: micro_batches(trainer.model, examples, budget.tokens), _cross_entropy(examples)
        )
        return {"loss": loss, "tokens": sum(example.tokens for example in examples)}

    trainer, held_out = Trainer(optimizer, budget), [data.held_out] if data.held_out else []
    return batch_step(trainer, settings, data.chats, held_out, measure, step)


def mean_loss(model: LanguageModel, examples: Sequence[Example], budget: int) -> float:
    """A step's passes, with no retry. Where gradients are enabled, it accumulates them too."""
    return float(summed(model, micro_batches(model, examples, budget), _cross_entropy(examples)))


def _cross_entropy(examples: Sequence[Example]) -> Share[MicroBatch]:
    """The mean over all trained tokens."""
    tokens = trained_tokens(examples)
    return lambda batch: -batch.score(entropy=False)[0].sum() / tokens
