"""Means with intervals, over units that are independent of each other: prompts, seeds or chats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    mean: float
    interval: list[float] | None
    """One unit bounds nothing."""


def mean_of(values: Sequence[float], weights: Sequence[float] | None = None) -> Estimate:
    """With Student's interval. Weighted, the mean is a ratio of sums, and its error that of a ratio."""
    count, shares = len(values), np.ones(len(values)) if weights is None else np.array(weights, float)
    mean = float(np.average(values, weights=shares))
    if count < 2:
        return Estimate(mean, None)
    residuals = (np.array(values) - mean) * shares / shares.sum()
    error = math.hypot(*residuals) * math.sqrt(count / (count - 1))
    reach = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
    return Estimate(mean, [mean - reach, mean + reach])


def share_of(values: Sequence[float]) -> Estimate:
    """Of values from 0 to 1, with Wilson's interval, which keeps a width where all are 0 or all are 1.

    It takes each unit for one coin. No value in that range varies more, so for fractions it errs wide.
    """
    mean, spread = float(np.mean(values)), float(ndtri((1 + CONFIDENCE) / 2)) ** 2 / len(values)
    centre, reach = mean + spread / 2, math.sqrt(spread * (mean * (1 - mean) + spread / 4))
    low, high = (centre - reach) / (1 + spread), (centre + reach) / (1 + spread)
    return Estimate(mean, [0.0 if mean == 0 else low, 1.0 if mean == 1 else high])


def pass_at(k: int, tries: int, solved: int) -> float:
    """The chance that k of these tries, taken at random, hold one that solved it (Chen et al., 2021)."""
    return 1 - math.comb(tries - solved, k) / math.comb(tries, k)
