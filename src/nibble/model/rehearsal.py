"""Passes that launch every kernel that training will, for `ahead.py` to note. They change nothing."""

import torch

from nibble.model.language_model import LanguageModel
from nibble.model.recompute import Savings
from nibble.ops.score.truncation import Truncation
from nibble.ops.tree import TokenTree

FEWEST_TOKENS = 128
SCORED_TOKENS = 16


def lengths_within(most: int) -> list[int]:
    """From the longest down, and close enough together to meet every tiling."""
    powers = (FEWEST_TOKENS << n for n in range(most.bit_length()))
    return sorted({most, *(x for power in powers for x in (power, 3 * power // 2) if x < most)}, reverse=True)


def rehearse_pass(
    model: LanguageModel, tokens: int, entropy: bool, truncation: Truncation, replays: bool, is_tight: bool
) -> None:
    """If memory `is_tight`, every layer is recomputed. Either way it takes no more than a step."""
    prompt = [0] * (tokens // 2)
    tree = TokenTree([prompt + [token] * (tokens // 4) for token in (1, 2)])
    factors = [held.parameter for held in model.trainable.values()]
    routes_TLK = None
    if replays and (experts := model.architecture.experts):
        routes_K = torch.arange(experts.topk, dtype=torch.int32, device=model.ranks.device)
        routes_TLK = routes_K.repeat(len(tree), model.architecture.layers, 1)
    with torch.enable_grad():
        context = model.context(tree, 0, routes_TLK)
        hidden_ND = model(context, Savings(len(model.blocks) * is_tight))[:SCORED_TOKENS].clone()
        targets_N = torch.zeros(len(hidden_ND), dtype=torch.int64, device=hidden_ND.device)
        with torch.no_grad():
            model.score(hidden_ND.detach(), targets_N, 1.0, entropy, truncation)
        scores = model.score(hidden_ND, targets_N, 1.0, entropy, truncation)
        torch.autograd.grad(scores.logprobs.sum(), factors, allow_unused=True)
