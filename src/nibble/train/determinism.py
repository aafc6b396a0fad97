"""Training that gives the same bits every time on a GPU, where many of torch's sums have no fixed order."""

import sys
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
    # The public call also tells torch's compiler, which it takes seconds to import if nothing else has.
    is_imported = "torch._inductor.config" in sys.modules
    use: Any = torch.use_deterministic_algorithms if is_imported else torch._C._set_deterministic_algorithms
    use(True)
    try:
        yield
    finally:
        use(False)
        options.fill_uninitialized_memory = filled
