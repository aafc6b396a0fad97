"""`max_step_kl`: a bound on how far one step may move the policy.

Clipping bounds the objective and not the movement, and with one update to a batch it does nothing at all.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MOST_HALVINGS = 10
TOKENS_A_STRETCH = 64
"""A longer sample counts as several. Rounding alone moves each of its tokens a little."""
ONE_GROUP_IN = 4
"""How many of a step's groups are scored again."""


def stretches(lengths_S: Tensor) -> float:
    return float((lengths_S / TOKENS_A_STRETCH).clamp(min=1).sum())


@torch.no_grad()
def shrink_update(
    parameters: Sequence[Tensor], before: Sequence[Tensor], movement: Callable[[], float], bound: float
) -> dict[str, float]:
    """Halves the way from `before` until `movement` is within the bound. Adam's moments stay as they are.

    What a thousandth of the update still moves is rounding, or a token that passes to another expert. No step
    can avoid that, so it is then allowed on top of the bound, and the policy never stands still.
    """

    def scale_by(share: float) -> None:
        for parameter, start in zip(parameters, before, strict=True):
            parameter.lerp_(start.to(parameter.device), 1 - share)

    moved = [movement()]
    while not moved[-1] <= bound and len(moved) <= MOST_HALVINGS:
        scale_by(0.5)
        moved.append(movement())
    if not math.isfinite(least := moved[-1]):
        for parameter, start in zip(parameters, before, strict=True):
            parameter.copy_(start)
        return {"step_kl": 0.0, "step_scale": 0.0}
    halvings = len(moved) - 1
    if (
        least > bound
        and (halvings := next(n for n, kl in enumerate(moved) if kl <= least + bound)) < MOST_HALVINGS
    ):
        scale_by(2.0 ** (MOST_HALVINGS - halvings))
    return {"step_kl": moved[halvings], "step_scale": 0.5**halvings}
