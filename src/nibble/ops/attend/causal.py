"""cuDNN's fused attention, for a micro-batch that is one long sequence with a plain causal mask."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nibble.nvfp4.gpus import capability
from nibble.ops.attend.reference import attend_causally

FEWEST_TOKENS = 8192
"""cuDNN takes about 0.3 s to plan each new length, which a short sequence would not earn back."""
HEAD_SIZE = 128


def suits(q_THK: Tensor, v_TGV: Tensor) -> bool:
    """Only where it has run. It adds up the queries' gradient in no fixed order."""
    return (
        capability(q_THK.device) == (9, 0)
        and q_THK.dtype == torch.bfloat16
        and q_THK.shape[2] == v_TGV.shape[2] == HEAD_SIZE
        and len(q_THK) >= FEWEST_TOKENS
        and not torch.are_deterministic_algorithms_enabled()
    )


def attend(q_THK: Tensor, k_TGK: Tensor, v_TGK: Tensor, scale: float) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return attend_causally(q_THK.contiguous(), k_TGK.contiguous(), v_TGK.contiguous(), scale)
