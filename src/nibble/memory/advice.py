"""What to change so that a run which is refused would fit."""

from collections.abc import Iterator
from dataclasses import replace

from nibble.errors import Refusal
from nibble.memory.fit import MOST_RANKS, leanest_layout
from nibble.memory.planner import GB, plan
from nibble.memory.setup import Setup
from nibble.model.settings import ParallelSettings
from nibble.train.settings import RlSettings

LEAST_RANK_TO_ADVISE = 4


def advice(setup: Setup, ranks: int, room: float, new_adapter: bool = True) -> str:
    """Takes the change that saves the most until the plan fits, and then more ranks if it still does not."""
    taken: dict[str, str] = {}
    while (peak := plan(setup).peak) > room:
        options = [
            (plan(changed).peak, kind, words, changed)
            for kind, words, changed in _changes(setup, ranks, new_adapter)
        ]
        # What fits by itself goes first. `_changes` come in order of rising cost to the user.
        best = next((o for o in options if o[0] <= room), min(options, key=lambda o: o[0]))
        if best[0] > room and best[0] > 0.99 * peak:
            break
        _, kind, taken[kind], setup = best
    # More processes on one CPU share the same memory.
    while plan(setup).peak > room and setup.device == "cuda" and (ranks := 2 * ranks) <= MOST_RANKS:
        setup = leanest_layout(setup, ranks)
        taken["layout"] = f"{ranks} ranks with {_spell(setup.layout)}"
    if (peak := plan(setup).peak) > room:
        return f"no setting brings it under {peak / GB:.3g} GB, so it needs a larger machine"
    return f"it would need {peak / GB:.3g} GB with {', and '.join(taken.values())}"


def _changes(setup: Setup, ranks: int, new_adapter: bool) -> Iterator[tuple[str, str, Setup]]:
    settings = setup.settings

    def setting(name: str, value: object, changed: Setup) -> tuple[str, str, Setup]:
        return name, f"{name}={str(value).lower()}", changed

    def top_level(name: str, value: object) -> tuple[str, str, Setup]:
        return setting(name, value, replace(setup, settings=settings.model_copy(update={name: value})))

    yield setting("model.layouts", 1, setup.changed("model", layouts=1))
    yield setting("model.recompute", True, setup.changed("model", recompute=True))
    if settings.model.offload is False and setup.device == "cuda":
        yield setting("model.offload", True, setup.changed("model", offload=True))
    if settings.model.offload_lora is False and setup.device == "cuda":
        yield setting("model.offload_lora", True, setup.changed("model", offload=True, offload_lora=True))
    leanest = leanest_layout(setup, ranks)
    yield "layout", _spell(leanest.layout), leanest
    if isinstance(settings, RlSettings):
        yield top_level("split_gradients", False)
        yield top_level("scratch_gb", 0)
        yield top_level("max_tokens", max(settings.max_tokens // 2, min(settings.max_tokens, 128)))
    if setup.tokens >= 1024:
        yield setting("micro_batch_tokens", setup.tokens // 2, replace(setup, tokens=setup.tokens // 2))
    if new_adapter and settings.lora.experts == "each":
        yield setting("lora.experts", "shared-outer", setup.changed("lora", experts="shared-outer"))
    if new_adapter and (rank := settings.lora.rank // 2) >= LEAST_RANK_TO_ADVISE:
        yield setting("lora.rank", rank, setup.changed("lora", rank=rank))
    try:
        (packed := setup.repacked("all")).check()
    except Refusal:
        return
    yield "pack", "a base from `nibble quantize --pack all`", packed


def _spell(layout: ParallelSettings) -> str:
    return " ".join(f"model.parallel.{name}={ways}" for name, ways in layout if (name, ways) != ("pp", 1))
