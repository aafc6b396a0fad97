"""Sampling with the trainer's own modules, in the trainer's process."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.tree import TokenTree
from nibble.sampling import IsOver, Rollout, Sampling
from nibble.sampling.engine.cache import Prefill

LIVE_SHARE_WORTH_KEEPING = 0.5


class EmbeddedSampler:
    """Under torchrun every rank draws the same rollouts, in step."""

    def __init__(self, model: LanguageModel, scratch_gb: float = 1.0) -> None:
        self.model, self.scratch_bytes = model, scratch_gb * 1e9

    @torch.inference_mode()
    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
    ) -> list[list[Rollout]]:
        model, device = self.model, self.model.ranks.device
        rollouts = [Rollout() for _ in range(len(prompts) * count)]
        # Drawn beforehand, so that a rollout's luck does not depend on when the others end.
        generator = torch.Generator().manual_seed(seed)
        luck_BL = torch.rand(len(rollouts), sampling.max_tokens, generator=generator).to(device)
        tree = TokenTree(prompts)
        prefill = Prefill(tree, count, sampling.max_tokens, device)
        cache = prefill.cache
        owners = dict(enumerate(range(len(rollouts))))  # The rollout of each live row of the cache.
        with model.merged(self.scratch_bytes):
            hidden_BD = model(torch.from_numpy(tree.tokens).to(device), prefill)[prefill.nodes_BP[:, -1]]
            for position in range(sampling.max_tokens):
                tokens_B, logprobs_B = _draw(
                    model.logits(hidden_BD), luck_BL[:, position], sampling.temperature
                )
                tokens_B = model.ranks.agree(tokens_B)
                tokens, logprobs = tokens_B.tolist(), logprobs_B.tolist()
                for row, number in list(owners.items()):
                    rollout = rollouts[number]
                    rollout.tokens.append(tokens[row])
                    rollout.logprobs.append(logprobs[row])
                    if tokens[row] in sampling.stop_tokens or (
                        is_over and is_over(number // count, rollout.tokens)
                    ):
                        del owners[row]
                if not owners or position == sampling.max_tokens - 1:
                    break
                if len(owners) <= LIVE_SHARE_WORTH_KEEPING * len(tokens):
                    cache.keep(live := torch.tensor(list(owners), device=device))
                    tokens_B, luck_BL, owners = (
                        tokens_B[live],
                        luck_BL[live],
                        dict(enumerate(owners.values())),
                    )
                cache.advance()
                hidden_BD = model(tokens_B, cache)
        if not torch.tensor([sum(rollout.logprobs) for rollout in rollouts]).isfinite().all():
            raise Refusal(
                "the model's logits are not finite; check the base with `nibble inspect`, or lower lr"
            )
        return [rollouts[start : start + count] for start in range(0, len(rollouts), count)]


def _draw(logits_BV: Tensor, luck_B: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs_BV = (logits_BV / (temperature or 1.0)).log_softmax(-1)
    if temperature:
        cumulative_BV = logprobs_BV.exp().cumsum(-1, dtype=torch.float64)
        threshold_B1 = luck_B.unsqueeze(1) * cumulative_BV[:, -1:]
        tokens_B1 = torch.searchsorted(cumulative_BV, threshold_B1, right=True).clamp_(
            max=logits_BV.shape[1] - 1
        )
    else:
        tokens_B1 = logits_BV.argmax(-1, keepdim=True)
    return tokens_B1.squeeze(1), logprobs_BV.gather(1, tokens_B1).squeeze(1)
