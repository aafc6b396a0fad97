"""A step's episodes, cut into micro-batches, as the objective's inputs. S counts episodes, and N tokens."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from nibble.model.language_model import LanguageModel, Scores
from nibble.ops.score.truncation import Truncation
from nibble.train.batches import MicroBatch
from nibble.train.budget import Budget
from nibble.train.prompt_sharing import group_batches, leaders_last
from nibble.train.rl import guard, objective
from nibble.train.rl.credit import token_advantages
from nibble.train.rl.trajectory import Group
from nibble.train.settings import RlSettings
from nibble.train.waves import in_waves


class Experience:
    """Every rank has all the episodes, and scores the tokens of its own micro-batches."""

    def __init__(
        self, model: LanguageModel, groups: Sequence[Group], settings: RlSettings, budget: Budget
    ) -> None:
        self._model, self._ranks, self._settings, device = model, model.ranks, settings, model.ranks.device
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        episodes = [trajectory for group in groups for trajectory in group.trajectories]
        examples = [[e for episode in group.trajectories for e in episode.examples()] for group in groups]
        self._cached_cut = cache(
            lambda count, tokens, _: group_batches(model, examples[:count], tokens, budget)
        )
        self._budget, self._groups, self._watched = (
            budget,
            len(groups),
            groups[: -(-len(groups) // guard.ONE_GROUP_IN)],
        )
        # An episode that forgets its history is several sequences, which may lie in different micro-batches.
        self._may_be_split = sum(map(len, examples)) > len(episodes)
        lengths_S = torch.tensor([len(episode.tokens) for episode in episodes])
        counted_S = torch.tensor([not (episode.cut and settings.mask_truncated) for episode in episodes])
        length = settings.max_tokens if settings.fixed_length_loss else None
        weights_N = objective.token_weights(lengths_S, counted_S, settings.token_level_loss, length)
        advantages_N = torch.cat([token_advantages(group, settings) for group in groups])
        self.count, self.has_advantages = len(weights_N), bool(advantages_N[weights_N > 0].any())
        self._weights_N, self._advantages_N = weights_N.to(device), advantages_N.to(device)
        self._lengths_S, self._episodes_N = (
            lengths_S.to(device),
            torch.repeat_interleave(lengths_S).to(device),
        )
        sampled_N = np.concatenate([rollout.logprobs for rollout in rollouts], dtype=np.float32)
        self._sampled_N = torch.from_numpy(sampled_N).to(device)
        self._before_truncation = rollouts[0].before_truncation
        self._old_N, self._reference_N = torch.zeros_like(self._sampled_N), torch.zeros_like(self._sampled_N)
        self._sampler_N = self._sampled_N.clone()

    @torch.no_grad()
    def take_reference(self) -> None:
        """The weights as they are now are those that the KL term pulls towards."""
        for batch, logprobs in self._logprobs(self._cut(self._groups, self._budget.tokens)):
            self._reference_N[batch.span] = logprobs

    def batches(self, is_first: bool, tokens: int) -> list[MicroBatch]:
        """For one pass of `scored`."""
        batches = self._cut(self._groups, tokens)
        self._log_ratios_S = torch.zeros(len(self._lengths_S), device=self._ranks.device)
        if self._settings.ratio == "sequence" and not is_first and self._may_be_split:
            with torch.no_grad():
                parts = (self._log_ratios(*each) for each in self._logprobs(batches))
                self._log_ratios_S = self._ranks.over_batches(sum(parts, self._log_ratios_S))
        return batches

    def scored(self, is_first: bool, batch: MicroBatch) -> objective.Tokens:
        """By the weights as they are now. The first pass gives the old log-probabilities."""
        span, (logprobs, entropy, log_kept) = batch.span, self._score(batch, entropy=True)
        if is_first:
            self._old_N[span] = logprobs.detach()
            if self._before_truncation:
                self._sampler_N[span] = self._sampled_N[span] - log_kept
        log_ratios_S = self._log_ratios_S
        if self._settings.ratio == "sequence" and not is_first and not self._may_be_split:
            log_ratios_S = self._log_ratios(batch, logprobs.detach())
        return objective.Tokens(
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=self._old_N[span],
            sampler_logprobs=self._sampler_N[span],
            reference_logprobs=self._reference_N[span],
            advantages=self._advantages_N[span],
            weights=self._weights_N[span],
            episode_log_ratios=log_ratios_S[self._episodes_N[span]],
        )

    @torch.no_grad()
    def movement(self) -> float:
        """The KL of the first groups from the weights that the step began with. All ranks get one value."""
        total, episodes = self._old_N.new_zeros(()), sum(len(group.trajectories) for group in self._watched)
        old_N = self._old_N if self._ranks.dp == 1 else self._ranks.over_batches(self._old_N)  # Dealt anew.
        for batch, logprobs in self._logprobs(self._cut(len(self._watched), self._budget.tokens)):
            total += objective.kl_estimate(old_N[batch.span], logprobs).sum()
        return float(self._ranks.over_batches(total)) / guard.stretches(self._lengths_S[:episodes])

    def _cut(self, groups: int, tokens: int) -> list[MicroBatch]:
        """Of the first so many groups."""
        return self._cached_cut(groups, tokens, self._budget.may_share)

    def _logprobs(self, batches: Sequence[MicroBatch]) -> Iterator[tuple[MicroBatch, Tensor]]:
        ordered = in_waves(self._model, leaders_last(batches))
        return ((batch, self._score(batch).logprobs) for batch in ordered)

    def _score(self, batch: MicroBatch, entropy: bool = False) -> Scores:
        settings = self._settings
        return batch.score(
            settings.temperature, entropy, Truncation(settings.top_k, settings.top_p, settings.min_p)
        )

    def _log_ratios(self, batch: MicroBatch, logprobs: Tensor) -> Tensor:
        """What this micro-batch adds to each episode's mean."""
        sums_S = logprobs.new_zeros(len(self._lengths_S))
        sums_S.index_add_(0, self._episodes_N[batch.span], logprobs - self._old_N[batch.span])
        return sums_S / self._lengths_S
