"""GRPO (Shao et al., 2024) and DAPO (Yu et al., 2025) as pure functions.

G counts a group's samples, S a step's samples, and N their tokens laid end to end.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


def is_uniform(rewards_G: Tensor) -> bool:
    """Equal within rounding. Such a group ranks nothing above anything else."""
    return bool(rewards_G.max() - rewards_G.min() <= 1e-6 * rewards_G.abs().max())


def advantages(rewards_G: Tensor) -> Tensor:
    if is_uniform(rewards_G):  # Dividing would blow rounding noise up to full size.
        return torch.zeros_like(rewards_G)
    return (rewards_G - rewards_G.mean()) / rewards_G.std()


def discounted_returns(rewards: Sequence[float], discount: float) -> list[float]:
    """What each turn of an episode earned, with what followed it."""
    return list(accumulate(reversed(rewards), lambda later, reward: reward + discount * later))[::-1]


def overlong_penalties(lengths_G: Tensor, max_tokens: int, margin: int) -> Tensor:
    """DAPO's soft punishment: from 0 to 1 over the last `margin` tokens before the limit."""
    return (lengths_G - (max_tokens - margin)).clamp(min=0) / max(margin, 1)


def token_weights(lengths_S: Tensor, counted_S: Tensor, token_level: bool) -> Tensor:
    """They sum to one over the samples that count. DAPO weighs tokens alike, and GRPO samples."""
    shares_S = (lengths_S * counted_S).sum() if token_level else lengths_S * counted_S.sum()
    weights_S = counted_S / shares_S.clamp(min=1)
    return weights_S.repeat_interleave(lengths_S)


def clipped_policy_loss(
    logprobs_N: Tensor, old_logprobs_N: Tensor, advantages_N: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """PPO's surrogate. DAPO's clip-higher is clip_high > clip_low."""
    ratio_N = (logprobs_N - old_logprobs_N).exp()
    return -torch.minimum(ratio_N * advantages_N, ratio_N.clamp(1 - clip_low, 1 + clip_high) * advantages_N)


def importance_weights(old_logprobs_N: Tensor, sampler_logprobs_N: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, for a sampler whose arithmetic is not quite the trainer's."""
    return (old_logprobs_N - sampler_logprobs_N).exp().clamp(max=cap)


def kl_estimate(logprobs_N: Tensor, reference_logprobs_N: Tensor) -> Tensor:
    """GRPO's estimate of KL(policy, reference): unbiased, and never negative."""
    gap_N = reference_logprobs_N - logprobs_N
    return gap_N.exp() - gap_N - 1
