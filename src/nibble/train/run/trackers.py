"""Optional copies of the log, for TensorBoard and for Weights & Biases."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from nibble.errors import Refusal
from nibble.train.settings import TrainSettings

Tracker = Callable[[int, Mapping[str, float]], None]


def open_trackers(out: Path, settings: TrainSettings, step: int, exits: ExitStack) -> list[Tracker]:
    """`step` is the last one that counts: a resumed run logs the later ones again."""
    openers = {"tensorboard": _tensorboard, "wandb": _wandb}
    return [openers[name](out, settings, step, exits) for name in settings.trackers]


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}


def _tensorboard(out: Path, _: TrainSettings, step: int, exits: ExitStack) -> Tracker:
    module = _load("torch.utils.tensorboard", "tensorboard")
    writer = exits.enter_context(module.SummaryWriter(out / "tensorboard", purge_step=step + 1))

    def track(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return track


def _wandb(out: Path, settings: TrainSettings, _: int, exits: ExitStack) -> Tracker:
    """Project, entity and mode come from the usual WANDB_* variables."""
    wandb = _load("wandb", "wandb")
    try:
        run = exits.enter_context(wandb.init(dir=out, name=out.name, config=settings.model_dump(mode="json")))
    except wandb.errors.Error as error:
        raise Refusal(f"Weights & Biases did not start: {error}") from None
    return lambda step, values: run.log(dict(values), step=step)


def _load(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(f"trackers=[{extra}] needs nibble's extra `{extra}`") from None
