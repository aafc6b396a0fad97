"""Log-probabilities and entropies from logits that are never widened, kept or gathered from other ranks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nibble.model.fused import LOGITS_A_CHUNK, frozen
from nibble.model.fused.kernels.logits import summarize, to_gradient
from nibble.model.parallel import Ranks
from nibble.model.projection import Projection


class Score(torch.autograd.Function):
    """The targets' log-probabilities, and the entropies. Backward makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden_ND: Tensor, targets_N: Tensor, temperature: float, head: Projection, ranks: Ranks
    ) -> tuple[Tensor, Tensor]:
        width = head.values // hidden_ND.shape[1]  # Of this rank's part of the vocabulary.
        own_N = targets_N - width * ranks.groups.tp.rank()
        summary_N3 = hidden_ND.new_empty(len(hidden_ND), 3, dtype=torch.float32)
        for hidden, own, summary in _chunks(width, hidden_ND, own_N, summary_N3):
            summarize(frozen.output(head, hidden), own, temperature, summary)
        sums_RN, means_RN, chosen_RN = ranks.gather_tokens(summary_N3.unsqueeze(0)).unbind(2)
        sum_N = sums_RN.logsumexp(0)
        entropy_N = sum_N - ((sums_RN - sum_N).exp() * means_RN).sum(0)
        ctx.save_for_backward(hidden_ND, own_N, sum_N, entropy_N)
        ctx.temperature, ctx.head, ctx.width = temperature, head, width
        return chosen_RN.gather(0, (targets_N // width).unsqueeze(0)).squeeze(0) - sum_N, entropy_N

    @staticmethod
    def backward(ctx: Any, logprobs_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_ND, own_N, sum_N, entropy_N = ctx.saved_tensors
        figures_N4, grads = torch.stack((sum_N, entropy_N, logprobs_grad, entropy_grad), 1), []
        for hidden, own, figures in _chunks(ctx.width, hidden_ND, own_N, figures_N4):
            to_gradient(logits_NV := frozen.output(ctx.head, hidden), own, ctx.temperature, figures)
            grads.append(frozen.input_gradient(ctx.head, logits_NV))
            del logits_NV
        return torch.cat(grads), None, None, None, None


def _chunks(width: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(max(LOGITS_A_CHUNK // width, 1)) for tensor in tensors), strict=True)
