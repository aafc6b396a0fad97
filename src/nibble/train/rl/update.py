"""One RL update: the objective, applied to a step's groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from nibble.model.language_model import LanguageModel
from nibble.model.truncation import Truncation
from nibble.train.batches import MicroBatch, micro_batches
from nibble.train.optimizer import Optimizer
from nibble.train.rl import objective
from nibble.train.rl.credit import token_advantages
from nibble.train.rl.guard import shrink_update
from nibble.train.rl.trajectory import Group
from nibble.train.settings import RlSettings


class Policy:
    def __init__(self, model: LanguageModel, optimizer: Optimizer, settings: RlSettings) -> None:
        self.model, self.optimizer, self.settings = model, optimizer, settings
        self.reference = self.snapshot() if settings.kl_coefficient else []
        """The KL term pulls towards the adapter that the run started from."""

    def snapshot(self) -> list[Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.optimizer.parameters]

    @contextmanager
    def as_it_was(self, snapshot: Sequence[Tensor]) -> Iterator[None]:
        present = self.snapshot()
        try:
            self._assign(snapshot)
            yield
        finally:
            self._assign(present)

    def update(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        """Takes `updates` optimizer steps. The figures are those of the first, which is on-policy."""
        settings, ranks = self.settings, self.model.ranks
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        examples = [example for trajectory in trajectories for example in trajectory.examples()]
        batches = micro_batches(self.model, examples, settings.micro_batch_tokens)
        lengths_S = torch.tensor([len(trajectory.tokens) for trajectory in trajectories])
        counted_S = torch.tensor([not (each.cut and settings.mask_truncated) for each in trajectories])
        advantages_N = torch.cat([token_advantages(group, settings) for group in groups]).to(ranks.device)
        weights_N = objective.token_weights(lengths_S, counted_S, settings.token_level_loss).to(ranks.device)
        sampled_N = torch.tensor([p for rollout in rollouts for p in rollout.logprobs], device=ranks.device)
        truncation = Truncation(settings.top_k, settings.top_p)
        old_N, reference_N = torch.zeros_like(sampled_N), torch.zeros_like(sampled_N)
        if settings.kl_coefficient:
            with torch.no_grad(), self.as_it_was(self.reference):
                for batch in batches:
                    reference_N[batch.span] = batch.score(settings.temperature, False, truncation).logprobs

        # With no gradient, a step would only wear down Adam's estimates and make a later one too large.
        learns = bool(advantages_N[weights_N > 0].any() or settings.entropy_bonus or settings.kl_coefficient)
        before = self.snapshot() if learns and settings.max_step_kl else []
        figures: dict[str, float] = {}
        for update in range(settings.updates if learns else 1):
            sums = torch.zeros(3, device=ranks.device)
            for batch in batches:
                span = batch.span
                with torch.set_grad_enabled(learns):
                    logprobs, entropy, log_kept = batch.score(settings.temperature, True, truncation)
                if update == 0:
                    old_N[span] = logprobs.detach()
                    if rollouts[0].before_truncation:
                        sampled_N[span] -= log_kept
                surrogate = objective.clipped_policy_loss(
                    logprobs, old_N[span], advantages_N[span], settings.clip_low, settings.clip_high
                )
                correction = objective.importance_weights(
                    old_N[span], sampled_N[span], settings.importance_cap
                )
                terms = {"policy": weights_N[span] @ (correction * surrogate)}
                if settings.entropy_bonus:
                    terms["entropy"] = -settings.entropy_bonus * (weights_N[span] @ entropy)
                if settings.kl_coefficient:
                    divergence = objective.kl_estimate(logprobs, reference_N[span])
                    terms["kl"] = settings.kl_coefficient * (weights_N[span] @ divergence)
                loss = torch.stack(list(terms.values())).sum()
                if len(terms) > 1 and settings.split_gradients and update == 0:
                    self.optimizer.backward_apart(terms)
                elif learns:
                    loss.backward()
                sums += torch.stack(
                    (loss, entropy.sum(), (old_N[span] - sampled_N[span]).abs().sum())
                ).detach()
            total, entropy_sum, gap_sum = (ranks.total(sums) / ranks.tp).tolist()
            norms = self.optimizer.step(step, total) if learns else {"grad_norm": 0.0}
            if len(terms) == 1:
                norms["policy_grad_norm"] = norms["grad_norm"]
            count = len(sampled_N)
            figures = figures or {
                "loss": total,
                "entropy": entropy_sum / count,
                "logprob_gap": gap_sum / count,
                **norms,
            }
        if before and settings.max_step_kl:
            movement = partial(self._movement, batches, old_N, len(trajectories))
            figures |= shrink_update(self.optimizer.parameters, before, movement, settings.max_step_kl)
        return figures

    def _movement(self, batches: Sequence[MicroBatch], old_N: Tensor, samples: int) -> float:
        """The KL from the weights that the step began with, in nats a sample. All ranks get one value."""
        settings, ranks = self.settings, self.model.ranks
        truncation, total = Truncation(settings.top_k, settings.top_p), old_N.new_zeros(())
        for batch in batches:
            new_N = batch.score(settings.temperature, False, truncation).logprobs
            total += objective.kl_estimate(old_N[batch.span], new_N).sum()
        return float(ranks.total(total)) / ranks.tp / samples

    @torch.no_grad()
    def _assign(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.optimizer.parameters, values, strict=True):
            parameter.copy_(value)
