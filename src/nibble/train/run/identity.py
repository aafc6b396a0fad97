"""What must stay the same for a run to be resumed: its settings and its inputs, by content."""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nibble import migration
from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data.settings import RowSettings
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.settings import LoraSettings
from nibble.settings import flatten
from nibble.tasks.plugins import plugins
from nibble.tasks.settings import TaskSettings
from nibble.train.run.job import Job
from nibble.train.settings import TrainSettings
from nibble.train.tracker_settings import TrackerSettings

# These change how long a run goes on or how it is laid out, and not what it computes.
FREE = (
    *("steps", "epochs", "save_seconds", "keep_every", "accept_new_reward", *TrackerSettings.model_fields),
    *(TaskSettings.model_fields.keys() - {"solved_reward"}),
    *("micro_batch_tokens", "scratch_gb", "speculative", "engine", "sglang"),
    *("model.recompute", "model.recomputed_layers", "model.device", "model.fused", "model.deterministic"),
    *("model.parallel", "model.offload", "model.offloaded_layers", "model.offload_lora"),
    *("push_to_hub", "hub_private_repo"),
    *(name for plugin in plugins() for name in plugin.free_settings),
)
ROWS = "the count of rows that fit max_length"
# The saved tensors, or the run's place in its data, mean nothing under other values of these.
FIXED = (
    *("command", "seed", "batch_size", "group_size", "on_policy", ROWS),
    *(name for plugin in plugins() for name in plugin.settings.model_fields),
    *(RowSettings.model_fields.keys() - {"max_length"}),
    *(f"lora.{name}" for name in LoraSettings.model_fields.keys() - {"dropout"}),
)
OF_THE_LOSS = {"beta", "loss_type", "sft_weight", "samples", "max_tokens", "temperature"}
REWARD = "the reward's content"
START = "the starting adapter's content"
DATA = "the data's content"
SAMPLES_A_FILE = 32
SAMPLE_BYTES = 2**16

Changes = dict[str, tuple[Any, Any]]
"""What each was, and what it is."""

_NOTES = ("transformers_version", "_name_or_path")


class Identity:
    def __init__(
        self,
        kind: str,
        job: Job,
        settings: TrainSettings,
        inputs: Mapping[str, str],
        rows: int,
        template: Template,
    ) -> None:
        self._kind, self._out, self._settings, self._data = kind, job.out, settings, job.data
        self.digests = {
            "the base": folder_digest(locate(job.model)),
            "the starting adapter": folder_digest(job.adapter) if job.adapter else None,
            **model_inputs(locate(job.model), template),
            **inputs,
        }
        self.fixed = identity(kind, settings, self.digests) | {ROWS: rows}

    def changes_from(self, state: Mapping[str, Any]) -> Changes:
        """Refuses any that would not leave the saved state valid."""
        changes = self._changes(state)
        barred = [name for name in changes if _is_among(name, FIXED) or name.endswith("'s content")]
        if barred and not (barred == [REWARD] and getattr(self._settings, "accept_new_reward", False)):
            found = "; ".join("{} was {!r} and is {!r}".format(name, *changes[name]) for name in barred)
            raise Refusal(
                f"{self._out} holds another run: {found}. "
                + "accept_new_reward=true goes on with this reward. " * (barred == [REWARD])
                + "To resume it, give the --adapter that its run.json names. " * (START in barred)
                + f"To go on from its weights, give --adapter {self._out / 'adapter'} and a new --out. "
                "--fresh starts over, and sets that run aside"
            )
        return changes

    def keyed_folder(self, states: Path) -> Path:
        """The hash changes whenever nibble gains a setting, so states are found by their records."""
        for file in sorted(states.glob("*/step-*/state.json")):
            with suppress(OSError, ValueError, KeyError, TypeError):
                state, keyed = json.loads(file.read_bytes()), file.parents[1]
                if keyed.name == digest([state["identity"], self._settings.steps]) and not self._changes(
                    state
                ):
                    return keyed
        return states / digest([self.fixed, self._settings.steps])

    def _changes(self, state: Mapping[str, Any]) -> Changes:
        saved = migration.saved_identity(state, self.fixed, DATA, self._data)
        return differences(saved, self.fixed, identity(self._kind, type(self._settings)(), {}))


def identity(kind: str, settings: TrainSettings, inputs: Mapping[str, str | None]) -> dict[str, Any]:
    fixed = {
        key: value for key, value in flatten(settings.model_dump(mode="json")) if not _is_among(key, FREE)
    }
    fixed["chat_template"] = fixed.get("chat_template") and "a file"  # It may move. Its text is an input.
    return {"command": kind, **fixed, **{f"{name}'s content": value for name, value in inputs.items()}}


def differences(saved: Mapping[str, Any], now: Mapping[str, Any], defaults: Mapping[str, Any]) -> Changes:
    """A setting newer than the saved state counts there as its default, and such an input as equal."""

    def is_option(key: str) -> bool:  # These come and go by the user's choice.
        return key.startswith(("template_options.", "columns."))

    newer = {key: defaults.get(key, now[key]) for key in now if not is_option(key)}
    saved = {**newer, **saved}
    return {
        key: (saved.get(key), now.get(key))
        for key in (*now, *filter(is_option, saved))
        if saved.get(key) != now.get(key) or (key in saved) != (key in now)
    }


def _is_among(name: str, names: Collection[str]) -> bool:
    """A section stands for all of its settings."""
    return any(name == other or name.startswith(f"{other}.") for other in names)


def model_inputs(folder: Path, template: Template) -> dict[str, str]:
    """What decides a model's answers, besides its weights."""
    config = {key: value for key, value in read_json(folder / CONFIG).items() if key not in _NOTES}
    return {
        "config.json": digest(config),
        "the tokenizer": template.tokenizer_digest()[:16],
        "the chat template": digest(template.text.rstrip("\n")),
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
