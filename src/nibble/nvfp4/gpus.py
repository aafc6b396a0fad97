"""What a device can run."""

import os
from functools import cache
from importlib.util import find_spec

import torch


@cache
def runs_triton(device: torch.device) -> bool:
    """True for a GPU with bf16 tensor cores, and for any device under Triton's interpreter."""
    if os.environ.get("TRITON_INTERPRET") != "1" and not (
        device.type == "cuda" and capability(device) >= (8, 0)
    ):
        return False
    return find_spec("triton") is not None


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
