"""The gated MLP in the three places where Megatron takes one: dense, shared expert and routed experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nibble.model.layers.router import Router
from nibble.model.loader import Loader
from nibble.model.megatron import MoELayer, MoESubmodules


class GatedMlp(nn.Module):
    """Gate and up stay apart, because a checkpoint may give them different tensor scales."""

    def __init__(self, loader: Loader, prefix: str, *_: Any, **__: Any) -> None:
        super().__init__()
        self.ranks = loader.ranks
        self.gate_proj = loader.projection(f"{prefix}.gate_proj")
        self.up_proj = loader.projection(f"{prefix}.up_proj")
        self.down_proj = loader.projection(f"{prefix}.down_proj")

    def inner(self, x_TD: Tensor, ends_E: Tensor | None = None) -> Tensor:
        return functional.silu(self.gate_proj(x_TD, ends_E)) * self.up_proj(x_TD, ends_E)


class SharedExpert(GatedMlp):
    def forward(self, x_S1D: Tensor) -> Any:
        x_TD = self.ranks.gather_tokens(x_S1D.squeeze(1))
        return self.ranks.scatter_tokens(self.down_proj(self.inner(x_TD)), x_S1D.shape[0]).unsqueeze(1)


class DenseMlp(SharedExpert):
    def forward(self, x_S1D: Tensor, **_: Any) -> tuple[Tensor, None]:
        return super().forward(x_S1D), None


class RoutedExperts(GatedMlp):
    def forward(self, x_TD: Tensor, counts_E: Tensor, mixing_T: Tensor) -> tuple[Tensor, None]:
        """Rows come sorted by expert. Megatron's dispatcher sums the result over expert tensor ranks."""
        ends_E = counts_E.cumsum(0, dtype=torch.int32).to(x_TD.device, non_blocking=True)
        inner_TF = self.inner(x_TD, ends_E) * mixing_T.unsqueeze(1)
        return self.down_proj(inner_TF.to(x_TD.dtype), ends_E), None


def mixture_of_experts(loader: Loader, prefix: str, **megatron_arguments: Any) -> nn.Module:
    experts = loader.architecture.experts
    assert experts is not None
    parts = MoESubmodules(
        experts=partial(RoutedExperts, loader, f"{prefix}.experts"),
        shared_experts=partial(SharedExpert, loader, f"{prefix}.shared_experts"),
        router=partial(Router, experts),
    )
    layer = MoELayer(submodules=parts, **megatron_arguments)
    router = f"{prefix}.{experts.router}"
    layer.router.weight = loader.parameter(f"{router}.weight")
    if experts.scoring == "sigmoid":
        layer.router.expert_bias = loader.parameter(f"{router}.e_score_correction_bias", torch.float32).data
    return layer
