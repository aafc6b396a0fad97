"""Supervised fine-tuning: cross-entropy on the assistant's tokens and their stop token."""

from collections.abc import Sequence
from typing import Any

from nibble.checkpoint import locate
from nibble.data import Chat
from nibble.data.template import Example
from nibble.model.language_model import LanguageModel
from nibble.train.batches import MicroBatches, micro_batches, trained_tokens
from nibble.train.budget import Plan
from nibble.train.opening import length_limits, open_trainer
from nibble.train.passes import Share, summed
from nibble.train.run.folder import Inputs, Run
from nibble.train.run.job import Job
from nibble.train.run.ownership import require_own
from nibble.train.settings import SftSettings
from nibble.train.sft.data import SftData
from nibble.train.steps import batch_step
from nibble.train.template import training_template
from nibble.train.trainer import Trainer


def train_sft(job: Job, chats: Sequence[Chat], settings: SftSettings, plan: Plan | None = None) -> None:
    require_own(job, "sft", has_best=False, keeps_adapters=bool(settings.keep_every))
    template = training_template(locate(job.model), settings, chats)
    data = SftData(chats, template, settings, *length_limits(job, plan))
    settings = settings.for_rows(len(data.chats))
    require_own(job, "sft", has_best := bool(data.held_out))
    trainer = open_trainer(job, settings, template, plan, data.longest)
    with Run("sft", job, trainer, Inputs({"the data": data.digest}, len(data.chats)), has_best) as run:
        run.train(lambda step: sft_step(step, trainer, data, settings))


def sft_step(step: int, trainer: Trainer, data: SftData, settings: SftSettings) -> dict[str, Any]:
    def measure(chats: Sequence[Sequence[Example]], _: int) -> dict[str, Any]:
        examples = [example for chat in chats for example in chat]
        [loss] = trainer.forward_backward(
            MicroBatches.of_examples(trainer.model, examples), _cross_entropy(examples)
        )
        return {"loss": loss, "tokens": sum(example.tokens for example in examples)}

    return batch_step(trainer, settings, data.chats, [data.held_out] if data.held_out else [], measure, step)


def mean_loss(model: LanguageModel, examples: Sequence[Example], budget: int) -> float:
    """A step's passes, with no retry. Where gradients are enabled, it accumulates them too."""
    return float(summed(model, micro_batches(model, examples, budget), _cross_entropy(examples)))


def _cross_entropy(examples: Sequence[Example]) -> Share:
    """The mean over all trained tokens."""
    tokens = trained_tokens(examples)
    return lambda batch: -batch.score(entropy=False)[0].sum() / tokens
