"""Drawing one token for each row, on the device of the logits."""

import math

from torch import Tensor

from nibble.model.truncation import is_kept

LONGEST_RUN = 128


def draw(
    logits_BV: Tensor,
    luck_B: Tensor,
    temperature_B: Tensor,
    top_k_B: Tensor,
    top_p_B: Tensor,
    candidates: int,
) -> tuple[Tensor, Tensor]:
    """The tokens at which the running sum of probabilities passes `luck_B`, and their log-probabilities.

    A temperature of 0 takes the likeliest token. `candidates` is the most that any row's truncation needs.
    """
    greedy_B1 = (temperature_B == 0).unsqueeze(1)
    likeliest_B1 = logits_BV.argmax(-1, keepdim=True)
    logprobs_BV = (logits_BV / temperature_B.float().unsqueeze(1).where(~greedy_B1, 1.0)).log_softmax(-1)
    shares_BV = logprobs_BV.exp()
    if candidates:
        shares_BV *= is_kept(logprobs_BV, candidates, top_k_B.unsqueeze(1), top_p_B.float().unsqueeze(1))
    # First a run of tokens and then one within it, so that no sum over the vocabulary is serial or in fp64.
    run = math.gcd(logits_BV.shape[1], LONGEST_RUN)
    shares_BNR = shares_BV.unflatten(1, (-1, run))
    runs_BN = shares_BNR.sum(-1).double()
    run_B1, left_B1 = _passing(runs_BN, luck_B.unsqueeze(1))
    within_B1, _ = _passing(
        shares_BNR.gather(1, run_B1.unsqueeze(2).expand(-1, 1, run)).squeeze(1).double(), left_B1
    )
    tokens_B1 = likeliest_B1.where(greedy_B1, run_B1 * run + within_B1)
    logprobs_B = logprobs_BV.gather(1, tokens_B1).squeeze(1)
    return tokens_B1.squeeze(1), logprobs_B - runs_BN.sum(-1).log() if candidates else logprobs_B


def _passing(shares_BN: Tensor, luck_B1: Tensor) -> tuple[Tensor, Tensor]:
    """Which share the luck falls in, never an empty one, and how far into it, from 0 to 1."""
    sums_BN = shares_BN.cumsum(-1)
    goal_B1 = luck_B1.clamp(0, 1 - 2**-40) * sums_BN[:, -1:]
    place_B1 = ((sums_BN > goal_B1) & (shares_BN > 0)).byte().argmax(-1, keepdim=True)
    return place_B1, 1 - (sums_BN.gather(1, place_B1) - goal_B1) / shares_BN.gather(1, place_B1)
