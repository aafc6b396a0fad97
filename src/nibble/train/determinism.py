"""Training that gives the same bits every time on a GPU, where many of torch's sums have no fixed order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nibble.model.settings import ModelSettings


@contextmanager
def repeatable(settings: ModelSettings) -> Iterator[None]:
    """Not for sampling, since some deterministic algorithms wait for the GPU, and no graph can hold that."""
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if settings.deterministic is False or not on_gpu or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic
    # Otherwise every new tensor is first filled with NaN.
    filled, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        options.fill_uninitialized_memory = filled
