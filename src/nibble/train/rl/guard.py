"""`max_step_kl`: a bound on how far one step may move the policy.

Clipping bounds the objective and not the movement, and with one update to a batch it does nothing at all.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MOST_HALVINGS = 20


@torch.no_grad()
def shrink_update(
    parameters: Sequence[Tensor], before: Sequence[Tensor], movement: Callable[[], float], bound: float
) -> dict[str, float]:
    """Halves the way from `before` until `movement` is within the bound. Adam's moments stay as they are."""
    for halvings in range(MOST_HALVINGS + 1):
        if (moved := movement()) <= bound:
            return {"step_kl": moved, "step_scale": 0.5**halvings}
        for parameter, start in zip(parameters, before, strict=True):
            parameter.lerp_(start.to(parameter.device), 0.5)
    for parameter, start in zip(parameters, before, strict=True):
        parameter.copy_(start)
    return {"step_kl": 0.0, "step_scale": 0.0}
