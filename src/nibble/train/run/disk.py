"""What a run's folder takes on disk, and the refusal of a run for which there is too little."""

import shutil
from pathlib import Path

from nibble.errors import Refusal
from nibble.model.settings import LoraSettings
from nibble.train.run import state
from nibble.train.run.job import Job
from nibble.train.settings import TrainSettings

MASTER_AND_MOMENTS = 3 * 4
ADAPTERS = 3
"""The last, the best, and the draft of either."""


def folder_bytes(settings: TrainSettings, lora: LoraSettings, values: int) -> int:
    """For a LoRA of `values` parameters, at the end of a long run. A state has the best weights too."""
    rounded = 2 if lora.dtype == "bf16" else 4
    kept = settings.steps // settings.keep_every if settings.keep_every else 0
    return values * (state.STATES_KEPT * (MASTER_AND_MOMENTS + rounded) + (ADAPTERS + kept) * rounded)


def require_disk(job: Job, settings: TrainSettings, lora: LoraSettings, values: int) -> None:
    needed, out = folder_bytes(settings, lora, values), job.out.absolute()
    free = shutil.disk_usage(next(path for path in (out, *out.parents) if path.exists())).free
    if not job.fresh:  # What a resumed run has written counts towards what it needs.
        places = [job.states or out / "state", *(out / name for name in ("adapter", "best", "adapters"))]
        free += sum(map(_bytes_in, places))
    if needed > free:
        remedy = "raise keep_every" if settings.keep_every else "lower lora.rank"
        raise Refusal(
            f"the saves of this run take {needed / 1e9:.3g} GB, and the disk of {job.out} has room for "
            f"{free / 1e9:.3g}; free some, choose another --out, or {remedy}"
        )


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors") if file.is_file())
