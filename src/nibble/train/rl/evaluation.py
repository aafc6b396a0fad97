"""How well the policy does, on samples that are never trained on and do not count as rollouts."""

from typing import Any

from nibble.system.seeds import derive_seed
from nibble.train.order import take
from nibble.train.rl.figures import outcome_figures
from nibble.train.rl.groups import Player


def evaluate(player: Player) -> dict[str, Any] | None:
    """One greedy answer to each held-out prompt, or with none held out, fresh groups from the others."""
    settings, greedy = player.settings, bool(player.held_out)
    size = 1 if greedy or player.is_episodic else settings.group_size  # A group's episodes share a seed.
    prompts = player.held_out or take(player.prompts, 0, -(-settings.evaluation_samples // size), seed=0)
    if not prompts:
        return None
    groups = player.play(prompts, size, derive_seed("evaluation", settings.seed, 0), greedy)
    samples = sum(len(group.scores) for group in groups)
    return {"samples": samples, "held_out": bool(player.held_out), **outcome_figures(groups)}
