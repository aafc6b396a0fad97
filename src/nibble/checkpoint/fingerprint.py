"""Telling apart models of the same shapes, while a model and its NVFP4 copy count as one."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch


def fingerprint(read: Callable[[str], Any], layers: int) -> str:
    """A digest of the norms' weights, which training moves and quantizing leaves alone.

    They are rounded to bf16 first, so the type that they are stored or held in does not matter.
    """
    norms = [f"layers.{n}.{at}_layernorm" for n in range(layers) for at in ("input", "post_attention")]
    weights = torch.cat([read(f"model.{norm}.weight").detach().bfloat16() for norm in [*norms, "norm"]])
    return hashlib.sha256(weights.view(torch.uint8).cpu().numpy().data).hexdigest()
