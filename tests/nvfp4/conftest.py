import os

import pytest
import torch

from nibble.nvfp4 import Packed

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["cpu" if INTERPRETING else pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """Where Triton runs: a card, or the CPU in the process that test_interpreter.py starts."""
    return request.param


@pytest.fixture
def random_packed():
    """Makes weights with every code and every block scale, zero and the subnormal ones included."""

    def make(shape, device):
        *leading, out, width = shape
        torch.manual_seed(0)
        return Packed(
            torch.randint(256, (*leading, out, width // 2), dtype=torch.uint8, device=device),
            torch.randint(0x7F, (*leading, out, width // 16), dtype=torch.uint8, device=device),
            (torch.rand(leading, device=device) + 0.5) * 1e-4,
        )

    return make
