"""What must stay the same for a run to be resumed: its settings and its inputs, by content."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nibble.settings import flatten
from nibble.train.settings import TrainSettings

# These change how long a run goes on or how it is laid out, and not what it computes.
MAY_CHANGE = (
    "steps",
    "save_seconds",
    "micro_batch_tokens",
    "scratch_gb",
    "model.recompute",
    "model.device",
    "trackers",
    "reward_seconds",
    "accept_new_reward",
)
REWARD = "the reward's content"
SAMPLES_A_FILE = 32
SAMPLE_BYTES = 2**16


def identity(kind: str, settings: TrainSettings, inputs: Mapping[str, str | None]) -> dict[str, Any]:
    fixed = {
        key: value
        for key, value in flatten(settings.model_dump(mode="json"))
        if key not in MAY_CHANGE + settings.may_change and not key.startswith(("model.parallel.", "sglang."))
    }
    return {"command": kind, **fixed, **{f"{name}'s content": value for name, value in inputs.items()}}


def differences(
    saved: Mapping[str, Any], now: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, str]:
    """A setting that is newer than the saved state counts there as its default."""
    saved = {**defaults, **saved}
    return {
        key: f"{key} was {saved.get(key)!r} and is {now[key]!r}" for key in now if saved.get(key) != now[key]
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def folder_digest(folder: Path) -> str:
    """Of the files' sizes and of evenly spaced samples, since a model can be 465 GB."""
    found = hashlib.sha256()
    for file in sorted(folder.glob("*.safetensors")):
        size = file.stat().st_size
        found.update(str(size).encode())
        with file.open("rb") as handle:
            for start in range(0, size, max(size // SAMPLES_A_FILE, SAMPLE_BYTES)):
                handle.seek(start)
                found.update(handle.read(SAMPLE_BYTES))
    return found.hexdigest()[:16]
