"""The terms that the verdict rules are written in: plateau, tenth, gain and interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.special import stdtrit

from nibble.report.logs import Run

PLATEAU_STEPS = 20
COLLAPSE_DEPTH = 0.2
CONFIDENCE = 0.9


def plateaus(run: Run) -> list[slice]:
    """Stretches of 20 or more unsolved steps whose mean reward is the same to four significant digits."""
    # Adding zero turns -0.0, which prints differently, into 0.0.
    levels = [
        None if solved else f"{reward + 0.0:.3e}"
        for reward, solved in zip(run.reward, run.solved, strict=True)
    ]
    found, start = [], 0
    for level, steps in groupby(levels):
        stop = start + len(list(steps))
        if level is not None and stop - start >= PLATEAU_STEPS:
            found.append(slice(start, stop))
        start = stop
    return found


def longest_plateau(run: Run) -> slice | None:
    return max(plateaus(run), key=lambda plateau: plateau.stop - plateau.start, default=None)


@dataclass(frozen=True)
class Collapse:
    peak: float
    level: float
    plateau: slice


def find_collapse(run: Run) -> Collapse | None:
    """The first plateau at least 20% under an earlier peak that was itself above the first step."""
    reward = run.reward
    for plateau in plateaus(run):
        peak, level = reward[: plateau.start].max(initial=reward[0]), reward[plateau.start]
        if peak > reward[0] and level <= peak - COLLAPSE_DEPTH * abs(peak):
            return Collapse(float(peak), float(level), plateau)
    return None


def tenth(values: np.ndarray) -> int:
    return math.ceil(len(values) / 10)


def last_tenth(values: np.ndarray) -> float:
    """The mean of what was logged in the last tenth of the steps."""
    return float(np.nanmean(values[-tenth(values) :]))


def best_tenth(values: np.ndarray) -> float:
    """The highest mean over consecutive steps that make up a tenth of the run, wherever they start."""
    return float(np.lib.stride_tricks.sliding_window_view(values, tenth(values)).mean(axis=1).max())


def reward_gain(run: Run) -> float:
    return last_tenth(run.reward) - float(run.reward[0])


def held_out_gain(run: Run) -> float:
    """Counts from the loss before any update, as the first step's reward in RL does."""
    return float(run.series("held_out_loss_before")[0]) - last_tenth(run.series("held_out_loss"))


def fitted_change(values: np.ndarray) -> float:
    """How far the least-squares line through the values moves from the first to the last."""
    positions = np.arange(len(values)) - (len(values) - 1) / 2
    # Measuring from the first value makes a constant series give exactly zero.
    return float((positions * (values - values[0])).sum() / (positions**2).sum() * (len(values) - 1))


def prompt_curve(run: Run, prompt: str) -> tuple[np.ndarray, np.ndarray]:
    """The rollouts drawn so far on one prompt, and its mean reward, at each step that drew it."""
    rollouts, reward = run.series("rollouts_by_prompt", prompt), run.series("reward_by_prompt", prompt)
    drawn = np.isfinite(rollouts) & np.isfinite(reward)
    return rollouts[drawn], reward[drawn]


def mean_reward_within(run: Run, prompt: str, budget: float) -> float:
    """The mean reward of a prompt's first `budget` rollouts. The step that passes it counts in part."""
    rollouts, reward = prompt_curve(run, prompt)
    return float(np.average(reward, weights=np.diff(np.minimum(rollouts, budget), prepend=0)))


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"{number(self.mean, '+')} (one seed, no interval)"
        return f"{number(self.mean, '+')} [{number(self.low, '+')}, {number(self.high, '+')}]"


def interval(differences: Sequence[float]) -> Interval:
    """Student's 90% interval for the mean of paired differences. One pair bounds nothing."""
    count, mean = len(differences), float(np.mean(differences))
    if count < 2:
        return Interval(mean, -math.inf, math.inf)
    error = float(np.std(differences, ddof=1)) / math.sqrt(count)
    reach = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
    return Interval(mean, mean - reach, mean + reach)


def number(value: float, sign: str = "") -> str:
    """Three significant digits, but never fewer than the whole part has."""
    return f"{value + 0.0:{sign}.0f}" if abs(value) >= 100 else f"{value + 0.0:{sign}.3g}"
