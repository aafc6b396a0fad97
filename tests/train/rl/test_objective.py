"""Small cases worked out on paper."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from nibble.train.rl import objective


def test_advantages_are_rewards_standardised_within_the_group():
    assert_close(objective.advantages(tensor([1.0, 2.0, 3.0])), tensor([-1.0, 0.0, 1.0]))


@pytest.mark.parametrize("rewards", [[0.0, 0.0], [0.3, 0.1 + 0.2], [670.0, 670.0000001]])
def test_rewards_equal_within_rounding_give_no_advantage(rewards):
    assert objective.advantages(tensor(rewards, dtype=torch.float64)).tolist() == [0, 0]


def test_tiny_rewards_that_differ_still_rank():
    assert not objective.is_uniform(tensor([1e-9, 2e-9]))


@pytest.mark.parametrize(
    ("token_level", "counted", "expected"),
    [
        (True, [True, True], [1 / 4] * 4),
        (False, [True, True], [1 / 2, 1 / 6, 1 / 6, 1 / 6]),
        (True, [False, True], [0, 1 / 3, 1 / 3, 1 / 3]),
        (False, [False, False], [0.0] * 4),
    ],
)
def test_dapo_weighs_tokens_alike_and_grpo_samples(token_level, counted, expected):
    assert_close(objective.token_weights(tensor([1, 3]), tensor(counted), token_level), tensor(expected))


@pytest.mark.parametrize(
    ("ratio", "advantage", "clip_high", "loss", "gradient"),
    [
        (1.25, 1.0, 0.2, -1.2, 0.0),
        (1.25, 1.0, 0.28, -1.25, -1.25),  # Clip-higher lets this one go on.
        (1.5, -1.0, 0.28, 1.5, 1.5),
        (0.5, -1.0, 0.28, 0.8, 0.0),
        (0.5, 1.0, 0.28, -0.5, -0.5),
    ],
)
def test_the_surrogate_stops_only_moves_that_have_gone_far_enough(
    ratio, advantage, clip_high, loss, gradient
):
    logprobs = tensor([math.log(ratio)], requires_grad=True)
    found = objective.clipped_policy_loss(logprobs.exp(), tensor([advantage]), 0.2, clip_high)
    found.backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((loss, gradient))


def test_the_kl_estimate_averages_to_the_divergence():
    policy, reference = tensor([0.7, 0.3]), tensor([0.4, 0.6])
    expected = 0.7 * math.log(0.7 / 0.4) + 0.3 * math.log(0.3 / 0.6)
    assert float(policy @ objective.kl_estimate(policy.log(), reference.log())) == pytest.approx(expected)


def test_importance_weights_are_capped_from_above_only():
    found = objective.importance_weights(tensor([0.9, 0.1]).log(), tensor([0.1, 0.4]).log(), cap=2.0)
    assert_close(found, tensor([2.0, 0.25]))


def test_the_overlong_penalty_rises_through_the_margin():
    assert_close(objective.overlong_penalties(tensor([3, 6, 8, 10]), 10, 4), tensor([0, 0, 0.5, 1]))
    assert objective.overlong_penalties(tensor([3, 10]), 10, 0).tolist() == [0, 0]
