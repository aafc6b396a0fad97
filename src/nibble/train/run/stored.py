"""A stored run goes on with the settings that it began with, wherever the command leaves them unset."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from nibble import migration
from nibble.settings import Settings, flatten, merge
from nibble.train.settings import TrainSettings

# Their defaults follow the model or the data.
_FOLLOWING = {"steps", "batch_size", "groups", "lora.rank", "lora.experts"}
_EITHER = ({"steps", "epochs"}, {"warmup_steps", "warmup_ratio"})
"""Giving one of these drops the stored value of the other."""
_WHOLE = ("template_options", "columns")
"""Settings whose value is a mapping of the user's own."""


def given(settings: Settings) -> dict[str, Any]:
    """What was set, by dotted name."""
    return _by_name(settings.model_dump(mode="json", exclude_unset=True))


def as_begun[S: TrainSettings](
    settings: S, kind: str, out: Path, states: Path | None = None, gpus: int = 1
) -> S:
    """`settings` as they are if there is no run of this `kind` to resume."""
    newest = max(
        states.glob("*/step-*/state.json") if states else out.glob("state/step-*/state.json"), default=None
    )
    if not newest:
        return settings
    state, record = _read(newest), {} if states else _read(out / "run.json")
    if record.get("kind", state.get("identity", {}).get("command")) != kind:
        return settings
    defaults, typed = _by_name(type(settings)().model_dump(mode="json")), given(settings)
    stored = dict((record or state).get("implied", {}))
    if not states:  # There a state is keyed by its settings, so that other settings start afresh.
        stored |= _stored(record, state, int(os.environ.get("WORLD_SIZE", gpus)))
    was_given = set((record or state).get("given", ()))
    left_out = {"accept_new_reward", *typed, *(x for two in _EITHER if two & typed.keys() for x in two)}
    kept = {
        name: value
        for name, value in stored.items()
        if name in defaults.keys() - left_out and (value != defaults[name] or name in was_given | _FOLLOWING)
    }
    return settings.parse(_nested(kept | typed))


def _stored(record: Mapping[str, Any], state: Mapping[str, Any], ranks: int) -> dict[str, Any]:
    """Without what suited only the machine that it ran on. The state serves if run.json is lost."""
    values = _by_name(record.get("settings") or _nested(state.get("identity", {}) | {"chat_template": None}))
    chosen = {"micro_batch_tokens", "model.recomputed_layers"} - set(record.get("given", ()))
    return {
        name: value
        for name, value in values.items()
        if name not in chosen and (record.get("ranks") == ranks or not name.startswith("model.parallel."))
    }


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    whole = {name: values[name] for name in _WHOLE if name in values}
    return dict(flatten({name: value for name, value in values.items() if name not in whole})) | whole


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    def nest(name: str, value: Any) -> dict[str, Any]:
        first, _, rest = name.partition(".")
        return {first: nest(rest, value) if rest else value}

    return reduce(merge, (nest(*pair) for pair in values.items()), {})


def _read(file: Path) -> Mapping[str, Any]:
    """What is damaged is named when the run resumes."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return migration.run_record(content)
    return {}
