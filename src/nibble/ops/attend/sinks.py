"""A sink is one more score in a head's softmax, the same for every query, whose value is zero."""

import torch
from torch import Tensor
from torch.nn import functional

MORE = 8
"""The dimensions that `as_first_key` adds to a head. Fused attention takes only multiples of it."""


def as_first_key(
    q_QHK: Tensor, k_LGK: Tensor, v_LGV: Tensor, sinks_H: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For kernels that know no sink. The result's first V dimensions count. There may be a batch axis.

    The queries carry the sinks in dimensions where only the new key is not zero. It takes two, since one
    would round them to bf16.
    """
    exact_H = sinks_H.float() / scale
    rounded_H = exact_H.to(q_QHK.dtype)
    more_HM = functional.pad(
        torch.stack((rounded_H, (exact_H - rounded_H).to(q_QHK.dtype)), 1), (0, MORE - 2)
    )
    k_LGK, v_LGV = (functional.pad(x, (0, MORE, 0, 0, 1, 0)) for x in (k_LGK, v_LGV))
    k_LGK[..., 0, :, -MORE:] = 1
    return torch.cat((q_QHK, more_HM.expand(*q_QHK.shape[:-1], MORE)), -1), k_LGK, v_LGV


def seeing_first_key(visible_QL: Tensor) -> Tensor:
    return functional.pad(visible_QL, (1, 0), value=True)
