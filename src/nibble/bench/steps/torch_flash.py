"""Lends transformers the FlashAttention 2 inside torch, where no package of FlashAttention is installed.

Without one, its continuous batching sets every row against the keys of all rows, under a mask. That takes
time by the square of the rows, and is not what a user who cares for speed would run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

NAME = "torch's flash_attention_2"
WIDEST_HEAD = 256


def is_wanted(model: Any) -> bool:
    """Only for plain attention over all earlier tokens, since it is given no window, sinks or cap."""
    config = model.config.get_text_config()
    return (
        not is_flash_attn_3_available(kernels_fallback_ok=True)
        and not is_flash_attn_2_available(kernels_fallback_ok=True)
        and model._supports_flash_attn
        and model.dtype == torch.bfloat16
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and not any(getattr(config, key, None) for key in ("sliding_window", "attn_logit_softcapping"))
        and (getattr(config, "head_dim", None) or 0) <= WIDEST_HEAD
    )


@contextmanager
def lent_to(model: Any) -> Iterator[None]:
    before, functions = model.config._attn_implementation, (_attend_whole, _attend, None, None, None)
    with mock.patch.multiple(flash, _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None):
        model.config._attn_implementation = "paged|flash_attention_2"
        try:
            yield
        finally:
            model.config._attn_implementation = before


def _attend_whole(q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, **_: Any) -> Tensor:
    """For the pass without a cache by which transformers learns the cache's sizes."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=softmax_scale, enable_gqa=True)
    return out.transpose(1, 2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    **_: Any,
) -> Tensor:
    """With the names of `flash_attn_varlen_func`, which transformers reads."""
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    found = torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, causal, False, scale=softmax_scale)
    return found[0]
