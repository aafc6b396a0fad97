"""What must stay the same for a run to be resumed: its settings and its inputs, by content."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.settings import flatten
from nibble.system.progress import notice
from nibble.train.run.job import Job
from nibble.train.settings import TrainSettings

# These change how long a run goes on or how it is laid out, and not what it computes.
MAY_CHANGE = (
    "steps",
    "epochs",
    "save_seconds",
    "micro_batch_tokens",
    "scratch_gb",
    "model.recompute",
    "model.recomputed_layers",
    "model.device",
    "model.fused",
    "model.deterministic",
    "trackers",
    "reward_seconds",
    "accept_new_reward",
)
REWARD = "the reward's content"
DATA = "the data's content"
SAMPLES_A_FILE = 32
SAMPLE_BYTES = 2**16

_NOTES = ("transformers_version", "_name_or_path")


class Identity:
    def __init__(
        self,
        kind: str,
        job: Job,
        settings: TrainSettings,
        inputs: Mapping[str, Any],
        template: Template | None,
        mended: bool,
    ) -> None:
        self._kind, self._out, self._settings, self._mended = kind, job.out, settings, mended
        self.digests = {
            "the base": folder_digest(locate(job.model)),
            "the starting adapter": folder_digest(job.adapter) if job.adapter else None,
            **(model_inputs(locate(job.model), template) if template else {}),
            **{name: digest(value) for name, value in inputs.items()},
        }
        self.fixed = identity(kind, settings, self.digests)

    def require_same(self, saved: Mapping[str, Any]) -> None:
        changes = self._changes(saved)
        only_the_reward = list(changes) == [REWARD]
        if changes and not (only_the_reward and getattr(self._settings, "accept_new_reward", False)):
            remedy = "--fresh starts over" + (
                ", and accept_new_reward=true goes on" if only_the_reward else ""
            )
            raise Refusal(f"{self._out} holds another run: {'; '.join(changes.values())}. {remedy}")

    def keyed_folder(self, states: Path) -> Path:
        """An earlier release hashed fewer settings and inputs, so its states are found by their records."""
        for file in sorted(states.glob("*/step-*/state.json")):
            with suppress(OSError, ValueError, KeyError, TypeError):
                saved, keyed = json.loads(file.read_bytes())["identity"], file.parents[1]
                if keyed.name == digest([saved, self._settings.steps]) and not self._changes(saved):
                    return keyed
        return states / digest([self.fixed, self._settings.steps])

    def _changes(self, saved: Mapping[str, Any]) -> dict[str, str]:
        changes = differences(saved, self.fixed, identity(self._kind, type(self._settings)(), {}))
        if self._mended and "the tokenizer's content" not in saved and DATA in changes:
            del changes[DATA]
            notice(
                "Warning: this release reads some rows of the data better than the one that saved the run, "
                "and so cannot tell whether the file has changed."
            )
        return changes


def identity(kind: str, settings: TrainSettings, inputs: Mapping[str, str | None]) -> dict[str, Any]:
    fixed = {
        key: value
        for key, value in flatten(settings.model_dump(mode="json"))
        if key not in MAY_CHANGE + settings.may_change and not key.startswith(("model.parallel.", "sglang."))
    }
    fixed["chat_template"] = fixed.get("chat_template") and "a file"  # It may move. Its text is an input.
    return {"command": kind, **fixed, **{f"{name}'s content": value for name, value in inputs.items()}}


def differences(
    saved: Mapping[str, Any], now: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, str]:
    """A setting newer than the saved state counts there as its default, and such an input as equal."""

    def is_option(key: str) -> bool:  # These come and go by the user's choice.
        return key.startswith("template_options.")

    newer = {key: defaults.get(key, now[key]) for key in now if not is_option(key)}
    saved = {**newer, **saved}
    return {
        key: f"{key} was {saved.get(key)!r} and is {now.get(key)!r}"
        for key in (*now, *filter(is_option, saved))
        if saved.get(key) != now.get(key) or (key in saved) != (key in now)
    }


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
