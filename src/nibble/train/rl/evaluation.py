"""How well the policy does, on samples that are never trained on and do not count as rollouts."""

from collections.abc import Sequence
from typing import Any

from nibble.system.seeds import derive_seed
from nibble.tasks import Prompt
from nibble.train.order import take
from nibble.train.rl.groups import Group, Player, outcome_figures

ROWS_A_BATCH = 64


def evaluate(player: Player) -> dict[str, Any] | None:
    """One greedy answer to each held-out prompt, or with none held out, fresh groups from the others."""
    if player.held_out:
        groups = _play(player, player.held_out, 1, greedy=True)
    else:
        size = player.settings.group_size
        prompts = take(player.prompts, 0, -(-player.settings.evaluation_samples // size), seed=0)
        groups = _play(player, prompts, size, greedy=False)
    if not groups:
        return None
    samples = sum(len(group.scores) for group in groups)
    return {"samples": samples, "held_out": bool(player.held_out), **outcome_figures(groups)}


def _play(player: Player, prompts: Sequence[Prompt], count: int, greedy: bool) -> list[Group]:
    groups, batch = [], max(ROWS_A_BATCH // count, 1)
    for start in range(0, len(prompts), batch):
        seed = derive_seed("evaluation", player.settings.seed, start)
        groups += player.play(prompts[start : start + batch], count, seed, greedy)
    return groups
