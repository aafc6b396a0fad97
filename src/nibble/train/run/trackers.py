"""Optional copies of the log, for TensorBoard and for Weights & Biases."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nibble.errors import Refusal
from nibble.system.extras import install_command
from nibble.system.progress import activity, notice
from nibble.train.tracker_settings import TrackerSettings

Tracker = Callable[[int, Mapping[str, float]], None]

CALLERS_STEP = "nibble/step"


def require_trackers(settings: TrackerSettings) -> None:
    """For before the model is loaded, which can take many minutes."""
    # Python takes the folder `wandb/` of an earlier run for a package, but one with no file of origin.
    specs = {name: importlib.util.find_spec(name) for name in settings.trackers}
    if missing := [name for name, spec in specs.items() if not (spec and spec.origin)]:
        raise Refusal(f"the tracker {missing[0]} is not installed; run: {install_command(*missing)}")


def open_trackers(
    out: Path, settings: TrackerSettings, step: int, exits: ExitStack, counters: dict[str, Any] | None = None
) -> list[Tracker]:
    """`step` is the last one that counts: a resumed run logs the later ones again.

    `counters` are saved with the run, and keep the id of its run in Weights & Biases.
    """
    require_trackers(settings)
    trackers = []
    for name in dict.fromkeys(settings.trackers):
        with activity(f"starting {name}"):
            if name == "tensorboard":
                track = _tensorboard(out, step, exits)
            else:
                track = _wandb(out, settings, exits, {} if counters is None else counters)
        trackers.append(_forgiving(name, track))
    return trackers


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}


def _forgiving(name: str, track: Tracker) -> Tracker:
    has_warned = False

    def try_to_track(step: int, values: Mapping[str, float]) -> None:
        nonlocal has_warned
        try:
            track(step, values)
        except Exception as error:
            if not has_warned:
                has_warned = True
                notice(f"Warning: {name} did not take step {step}: {error}. metrics.jsonl has every step.")

    return try_to_track


def _tensorboard(out: Path, step: int, exits: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = exits.enter_context(SummaryWriter(str(out / "tensorboard"), purge_step=step + 1))

    def track(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return track


def _wandb(out: Path, settings: TrackerSettings, exits: ExitStack, counters: dict[str, Any]) -> Tracker:
    """Project, entity and mode come from the usual WANDB_* variables."""
    import wandb

    config = settings.model_dump(mode="json")
    if wandb.run is not None:
        wandb.run.config.update({"nibble": config}, allow_val_change=True)
        return _guest_of(wandb.run)
    earlier = counters.get("wandb", {})
    name = settings.run_name or os.environ.get("WANDB_NAME") or earlier.get("name") or out.resolve().name
    resumed: dict[str, Any] = {"id": earlier["id"], "resume": "allow"} if earlier else {}
    try:
        run = wandb.init(dir=out, name=name, config=config, allow_val_change=True, **resumed)
    except wandb.errors.Error as error:
        raise Refusal(f"Weights & Biases did not start: {error}") from None
    exits.enter_context(run)
    counters["wandb"] = {"id": run.id, "name": name}
    return lambda step, values: run.log(dict(values), step=step)


def _guest_of(run: Any) -> Tracker:
    """The caller's run has a count of its own, and would drop steps that lie behind it."""
    defined = {CALLERS_STEP}

    def track(step: int, values: Mapping[str, float]) -> None:
        for name in values.keys() - defined:
            run.define_metric(name, step_metric=CALLERS_STEP)
        defined.update(values)
        run.log({**values, CALLERS_STEP: step})

    return track
