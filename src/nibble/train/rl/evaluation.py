"""How well the policy does, on samples that are never trained on and do not count as rollouts."""

from typing import Any

from nibble.system.progress import activity
from nibble.system.seeds import derive_seed
from nibble.train.order import take
from nibble.train.rl.groups import Collector
from nibble.train.rl.metrics import failure_metrics, outcome_metrics


def evaluate(collector: Collector) -> dict[str, Any] | None:
    """One greedy answer to each held-out prompt, or with none held out, fresh groups from the others.

    It is None if there are no samples, or all were dropped.
    """
    settings, greedy = collector.settings, bool(collector.held_out)
    size = 1 if greedy or collector.is_episodic else settings.group_size  # A group's episodes share a seed.
    prompts = collector.held_out or take(
        collector.prompts, 0, -(-settings.evaluation_samples // size), seed=0
    )
    if not prompts:
        return None
    what = "held-out prompts" if greedy else "episodes" if collector.is_episodic else "samples"
    with activity(f"evaluating {len(prompts) * size:,} {what}"):
        groups = collector.play(prompts, size, derive_seed("evaluation", settings.seed, 0), greedy)
    if not (samples := sum(len(group.scores) for group in groups)):
        return None
    dropped = failure_metrics(groups) if any(group.dropped for group in groups) else {}
    return {"samples": samples, "held_out": bool(collector.held_out), **outcome_metrics(groups), **dropped}
