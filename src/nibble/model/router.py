"""Megatron's router, able to repeat the choice of experts that a sampler made."""

from typing import Any

from torch import Tensor

from nibble.model.megatron import TopKRouter, topk_routing_with_score_function


class Router(TopKRouter):
    replayed: Tensor | None = None
    """[S, topk]. It stays set through backward, where a recomputed layer needs it again."""

    def routing(self, logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        if self.replayed is None:
            return super().routing(logits, **options)
        # Only the choice is replayed. The mixing weights are the trainer's, and carry its gradient.
        return topk_routing_with_score_function(
            logits.flatten(0, 1),
            self.topk,
            use_pre_softmax=self.config.moe_router_pre_softmax,
            scaling_factor=self.config.moe_router_topk_scaling_factor,
            score_function=self.score_function,
            precomputed_indices=self.replayed,
        )
