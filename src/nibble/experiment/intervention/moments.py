"""Which states of a finished run are taken on, and with what settings. It needs no torch."""

from pathlib import Path

import numpy as np

from nibble.errors import Refusal
from nibble.report.logs import RunLog, read_run
from nibble.report.measures import plateaus
from nibble.report.records import Unreadable
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.tracker_settings import TrackerSettings

DECIDED = ("steps", "groups", "micro_batch_tokens")
"""By the data or the memory plan, where they were not given."""
OUTWARD = {"push_to_hub", "keep_every", *TrackerSettings.model_fields}
"""A run that is only repeated publishes nothing."""


def read_finished(folder: Path) -> tuple[RunLog, RlCommandSettings]:
    try:
        run = read_run(folder, "rl")
    except Unreadable as error:
        raise Refusal(str(error)) from None
    # A setting that was left unset may mean more than its stored value says.
    kept = {*DECIDED, *(name.partition(".")[0] for name in run.record.given)} - OUTWARD
    kept &= RlCommandSettings.model_fields.keys()
    settings = RlCommandSettings.parse({k: v for k, v in run.record.settings.items() if k in kept})
    if not settings.entropy_bonus:
        raise Refusal(f"{folder} has no entropy_bonus to take away")
    for name in ("kl_coefficient", "loss", "max_lag", "overlong_tokens"):
        if getattr(settings, name):
            raise Refusal(f"{folder} sets {name}, so the bonus would not act alone")
    return run, settings


def moments(run: RunLog) -> dict[str, int]:
    """The steps, by what happens at each. The first step has no optimizer's state to take on."""
    identical = run.steps[(run.series("distinct_samples") == 1) & (run.steps > 1)]
    stalled = np.array([max(plateau.start + 1, 2) for plateau in plateaus(run)])
    found = {"first identical group": identical, "first plateau": stalled}
    return {name: int(steps[0]) for name, steps in found.items() if len(steps)}
