"""DPO: make each chosen answer likelier than its rejected one, as against the model at the start."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from nibble.checkpoint import locate
from nibble.data.pairs import Pair
from nibble.data.shelf import Shelf
from nibble.model.lora.others import Loras, frozen_copy
from nibble.train.batches import MicroBatch, MicroBatches, trained_tokens
from nibble.train.budget import Plan
from nibble.train.dpo import objective
from nibble.train.dpo.data import DpoData, Sides
from nibble.train.opening import length_limits, open_trainer
from nibble.train.run.folder import Inputs, Run
from nibble.train.run.job import Job
from nibble.train.run.ownership import require_own
from nibble.train.settings import DpoSettings
from nibble.train.steps import batch_step
from nibble.train.template import training_template
from nibble.train.trainer import Trainer


def train_dpo(job: Job, pairs: Shelf[Pair], settings: DpoSettings, plan: Plan | None = None) -> None:
    require_own(job, "dpo", has_best=False, keeps_adapters=bool(settings.keep_every))
    template = training_template(locate(job.model), settings)
    data = DpoData(pairs, template, settings, *length_limits(job, plan))
    settings = settings.for_rows(len(data.pairs))
    require_own(job, "dpo", has_best := bool(data.held_out))
    trainer = open_trainer(job, settings, template, plan, data.longest)
    reference = frozen_copy(trainer.model) if job.adapter else {}  # Before a saved state is read.
    with Run("dpo", job, trainer, Inputs({"the data": data.digest}, len(data.pairs)), has_best) as run:
        measure = partial(preference_loss, trainer, reference, settings)
        run.train(partial(batch_step, trainer, settings, data.pairs, data.held_out, measure))


def preference_loss(
    trainer: Trainer, reference: Loras, settings: DpoSettings, pairs: Sequence[Sides], step: int = 0
) -> dict[str, float]:
    """The mean over the pairs, with its metrics. Where gradients are enabled, it accumulates them too."""
    model, lengths = trainer.model, [trained_tokens(side) for pair in pairs for side in pair]
    places = {offset: number for number, offset in enumerate(accumulate(lengths, initial=0))}
    lengths_S, chosen_tokens = torch.tensor(lengths, device=model.ranks.device), sum(lengths[::2])
    batches = MicroBatches.of_units(model, units := [pair.examples for pair in pairs])
    reference_N = torch.cat(trainer.logprobs(batches, adapter=reference)).to(model.ranks.device)

    def share(batch: MicroBatch) -> Tensor:
        own = slice(places[batch.span.start], places[batch.span.stop])

        def by_answer(values_N: Tensor) -> Tensor:
            """A rank with no pair must still go backward through the model."""
            sums = [part.sum() for part in values_N.split(lengths[own])] if lengths[own] else []
            return (torch.stack(sums) if sums else values_N).view(-1, 2)

        logprobs_N = batch.score(entropy=False).logprobs
        log_ratios_P2 = by_answer(logprobs_N - reference_N[batch.span])
        loss = objective.pair_losses(log_ratios_P2, lengths_S[own].view(-1, 2), settings).sum() / len(pairs)
        if settings.sft_weight:
            loss = loss - settings.sft_weight * by_answer(logprobs_N)[:, 0].sum() / chosen_tokens
        return torch.cat((loss[None], objective.reward_metrics(log_ratios_P2, settings.beta) / len(pairs)))

    metrics = dict(zip(objective.METRICS, trainer.forward_backward(batches, share), strict=True))
    return metrics | {"tokens": sum(example.tokens for unit in units for example in unit)}
