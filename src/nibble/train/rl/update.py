"""One RL update: the objective, applied to a step's groups."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from nibble.system.pinned import parked
from nibble.train.batches import MicroBatch, MicroBatches
from nibble.train.determinism import repeatable
from nibble.train.rl import objective
from nibble.train.rl.experience import Experience
from nibble.train.rl.guard import shrink_update
from nibble.train.rl.own_loss import OwnLoss
from nibble.train.rl.trajectory import Group
from nibble.train.settings import RlSettings
from nibble.train.trainer import Trainer
from nibble.train.waves import goes_in_waves


class Policy:
    def __init__(self, trainer: Trainer, settings: RlSettings, loss: OwnLoss | None = None) -> None:
        self.model, self.optimizer, self.settings = trainer.model, trainer.optimizer, settings
        self._trainer, self._budget, self._loss = trainer, trainer.budget, loss
        self.reference = self.snapshot() if settings.kl_coefficient or (loss and loss.needs_reference) else []
        """The KL term pulls towards the adapter that the run started from."""

    def snapshot(self) -> list[Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.optimizer.parameters]

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        present, self.optimizer.has_moved = self.snapshot(), True
        try:
            self._assign(self.reference)
            yield
        finally:
            self._assign(present)
            self.optimizer.has_moved = False

    def update(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        """Takes `updates` optimizer steps. The metrics are those of the first, which is on-policy."""
        with repeatable(self.model.settings):
            return self._update(step, groups)

    def _update(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        settings, experience = self.settings, Experience(self.model, groups, self.settings, self._budget)
        if self.reference:
            with self._as_reference():
                self._budget.attempt(experience.take_reference)
        # With no gradient, a step would only wear down Adam's estimates and make a later one too large.
        if not (experience.has_advantages or settings.extra_terms or self._loss):
            with torch.no_grad():
                metrics = self._accumulate(experience, is_first=True)
            return metrics | {"grad_norm": 0.0, "policy_grad_norm": 0.0}
        began = time.monotonic()
        bounded = self.optimizer.parameters if settings.max_step_kl else []
        before = [parked(each) if each.is_cuda else each.detach().clone() for each in bounded]
        copying = time.monotonic() - began
        metrics = self._descend(step, experience, is_first=True)
        for _ in range(settings.updates - 1):
            metrics["clipped"] = self._descend(step, experience, is_first=False)["clipped"]
        if bound := settings.max_step_kl:
            began, movement = time.monotonic(), partial(self._budget.attempt, experience.movement)
            metrics |= shrink_update(self.optimizer.parameters, before, movement, bound)
            metrics["bound_seconds"] = round(copying + time.monotonic() - began, 3)
        return metrics

    def _descend(self, step: int, experience: Experience, is_first: bool) -> dict[str, float]:
        metrics = self._accumulate(experience, is_first)
        metrics |= self._trainer.optim_step(step=step)
        if not self.settings.extra_terms:
            metrics["policy_grad_norm"] = metrics["grad_norm"]
        return metrics

    def _accumulate(self, experience: Experience, is_first: bool) -> dict[str, float]:
        """The loss with its metrics, and where they are enabled, its gradients."""
        splits = bool(self.settings.extra_terms and self.settings.split_gradients and is_first)

        def share(only: str | None, batch: MicroBatch) -> Tensor:
            tokens = experience.scored(is_first, batch)
            terms = objective.loss_terms(tokens, self.settings, self._loss)
            loss = torch.stack(list(terms.values())).sum()
            if only:
                terms[only].backward()
            elif splits:
                if batch.sharing:
                    batch.sharing.prefix.keep_apart(terms)
                self.optimizer.backward_apart(terms)
            elif torch.is_grad_enabled():
                loss.backward()
            gap = (tokens.old_logprobs - tokens.sampler_logprobs).abs().sum()
            clipped = objective.is_clipped(tokens, self.settings).sum()
            kl = objective.kl_estimate(tokens.logprobs.detach(), tokens.reference_logprobs).sum()
            return torch.stack((loss, tokens.entropy.sum(), gap, clipped, kl)).detach()

        batches = MicroBatches(partial(experience.batches, is_first))
        # Stages and waves pass one gradient back, so there each term takes a pass.
        if splits and (self.model.pipeline or goes_in_waves(self.model)):
            apart = {}
            for name in objective.term_names(self.settings):
                total, *others = self._trainer.forward_backward(batches, partial(share, name))
                apart[name] = self.optimizer.take_gradients()
            self.optimizer.apart = apart
        else:
            total, *others = self._trainer.forward_backward(batches, partial(share, None))
        entropy, mean_gap, clipped, mean_kl = (value / experience.count for value in others)
        metrics = {"loss": total, "entropy": entropy, "logprob_gap": mean_gap}
        metrics |= {"kl": mean_kl} if self.settings.kl_coefficient else {}
        return metrics if is_first else metrics | {"clipped": clipped}

    @torch.no_grad()
    def _assign(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.optimizer.parameters, values, strict=True):
            parameter.copy_(value)
