"""Passes over micro-batches, summed over the ranks. N counts trained tokens, laid end to end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from nibble.model.language_model import LanguageModel
from nibble.train.batches import MicroBatch
from nibble.train.determinism import repeatable
from nibble.train.optimizer import Optimizer
from nibble.train.prompt_sharing import leaders_last
from nibble.train.waves import in_waves

Share = Callable[[MicroBatch], Tensor]
"""What a micro-batch adds to the loss, which is the first of several metrics. One that has taken its own
backward passes returns them detached."""
Slopes = Callable[[Tensor], tuple[float, Tensor]]
"""From all the log-probabilities to a loss, and to its derivative by each."""


def summed(model: LanguageModel, batches: Iterable[MicroBatch], share: Share) -> Tensor:
    """For a loss that is a sum. It takes one pass, with gradients where they are enabled."""

    def finish(batch: MicroBatch) -> Tensor:
        metrics = share(batch)
        if metrics.requires_grad:
            (metrics[0] if metrics.ndim else metrics).backward()
        return metrics.detach()  # The host takes its graph apart while the GPU still works.

    with _passes(model, drops=torch.is_grad_enabled()):
        if model.pipeline:
            total = model.pipeline.run(
                list(batches), lambda each: each.hidden(model), finish, lambda each: each.begin_dropout(model)
            )
        else:
            ordered = in_waves(model, leaders_last(batches))
            total = sum(map(finish, ordered), torch.zeros((), device=model.ranks.device))
    return model.ranks.over_batches(total).cpu().double()


def coupled(
    model: LanguageModel, batches: Sequence[MicroBatch], count: int, slopes: Slopes, temperature: float
) -> float:
    """For any loss. Over several micro-batches, a pass without gradients comes first."""
    is_whole, losses = len(batches) == 1 and model.ranks.size == 1, []
    known = None if is_whole else slopes(logprobs(model, batches, count, temperature, drops=True))

    def share(batch: MicroBatch) -> Tensor:
        logprobs_N = batch.score(temperature, entropy=False).logprobs
        loss, slopes_N = known or slopes(logprobs_N.detach())
        losses.append(loss)
        return logprobs_N @ slopes_N[batch.span].to(logprobs_N)

    summed(model, batches, share)
    return known[0] if known else losses[0]


@torch.no_grad()
def logprobs(
    model: LanguageModel, batches: Iterable[MicroBatch], count: int, temperature: float, drops: bool = False
) -> Tensor:
    """Of all `count` tokens, on every rank."""
    logprobs_N = torch.zeros(count, device=model.ranks.device)
    with _passes(model, drops):
        for batch in in_waves(model, batches):
            logprobs_N[batch.span] = batch.score(temperature, entropy=False).logprobs
    return model.ranks.over_batches(logprobs_N)


@contextmanager
def sparing_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Sets those so far aside, since a retry discards all. A call that fails adds nothing to them."""
    earlier = [parameter.grad for parameter in optimizer.parameters]
    optimizer.discard_gradients()
    try:
        yield
    except BaseException:
        optimizer.discard_gradients()
        raise
    finally:
        for parameter, gradient in zip(optimizer.parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)


@contextmanager
def _passes(model: LanguageModel, drops: bool) -> Iterator[None]:
    """With the LoRA's dropout on, if it `drops`."""
    if model.dropout:
        model.dropout.is_on = drops
    try:
        with repeatable(model.settings):
            yield
    finally:
        if model.dropout:
            model.dropout.is_on = False
