"""Every setting, with the docstring under its field. Those are read from the source, as Python drops them."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from nibble.api.chat import ChatSettings
from nibble.api.eval_settings import EvalSettings
from nibble.api.load_settings import LoadSettings
from nibble.data.settings import RowSettings, TemplateSettings
from nibble.experiment import jobs, rigs
from nibble.experiment import settings as experiment
from nibble.experiment.pretrained.settings import Pretrained, Subject
from nibble.model.settings import ON_EXPERTS, LoraSettings, ModelSettings, ParallelSettings
from nibble.quantization.settings import RoundingSettings
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.generation import GenerateOptions, GenerateSettings
from nibble.sampling.settings import Cuts
from nibble.sampling.sglang.settings import ServeSettings, SglangSettings
from nibble.server.settings import ServerSettings
from nibble.settings import Settings
from nibble.tasks.mario.plugin import MarioSection, MarioSettings
from nibble.tasks.settings import TaskSettings
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.sequences import PassSettings
from nibble.train.settings import (
    BatchSettings,
    DistillSettings,
    DpoSettings,
    RlSettings,
    SftSettings,
    TrainSettings,
)
from nibble.train.tracker_settings import TrackerSettings

# A title, what goes before each name, and the classes whose own fields it lists.
SECTIONS: dict[str, tuple[str, list[type[Settings]]]] = {
    "SFT and RL": ("", [TrainSettings, RowSettings, TrackerSettings]),
    "SFT": ("", [BatchSettings, SftSettings]),
    "DPO": ("", [DpoSettings]),
    "Distillation": ("", [DistillSettings]),
    "RL": ("", [RlSettings, TaskSettings, MarioSection, RlCommandSettings]),
    "The template": ("", [TemplateSettings]),
    "The LoRA": ("lora.", [LoraSettings]),
    "The model": ("model.", [ModelSettings]),
    "Parallelism": ("model.parallel.", [ParallelSettings]),
    "The engine": ("engine.", [EngineSettings]),
    "SGLang": ("sglang.", [SglangSettings]),
    "Mario": ("mario.", [MarioSettings]),
    "Evaluation": ("", [EvalSettings]),
    "Chat": ("", [ChatSettings]),
    "The server": ("", [ServerSettings]),
    "Rounding": ("", [RoundingSettings]),
    "A base model": ("", [experiment.BaseSettings]),
    "Its shape": ("shape.", [experiment.BaseShape]),
    "The sighted trial": ("", [experiment.TrialSettings]),
    "A rig": ("", [rigs.Rig]),
    "A job": ("jobs.STAGE.", [jobs.SlurmJob]),
    "The disk": ("disk_gb.", [rigs.Disk]),
    "An arm": ("study.NAME.", [rigs.Arm]),
    "The sweep": ("sweep.", [rigs.Sweep]),
    "A point of the sweep": ("", [rigs.Point]),
    "The sighted runs": ("sighted.", [rigs.Sighted]),
    "The pretrained runs": ("pretrained.", [Pretrained]),
    "A pretrained model": ("pretrained.models.NAME.", [Subject]),
}
TITLES = {kind: title for title, (_, kinds) in SECTIONS.items() for kind in kinds}
# Arguments of `generate` and of `load`'s model, and what is listed above under another class.
NOT_LISTED = {Cuts, GenerateOptions, GenerateSettings, LoadSettings, PassSettings, ServeSettings}
# Left unset, these do not simply take their field's default. `{}` stands for that default.
FOLLOWING = {
    (TrainSettings, "steps"): "one pass; in RL, {}",
    (TrainSettings, "micro_batch_tokens"): "by the memory, from {}",
    (RlSettings, "groups"): "by the data; with none, {}",
    (TaskSettings, "solved_reward"): "by the task",
    (LoraSettings, "rank"): f"by the model: {{}}, or `{ON_EXPERTS['rank']}` with experts",
    (LoraSettings, "experts"): f"`{ON_EXPERTS['experts']}`, if the model has experts",
    (LoraSettings, "targets"): "those of {} that the model has",
    (rigs.Rig, "pack"): "{}; under `pretrained`, by the model",
}


class Setting(NamedTuple):
    name: str
    default: str
    meaning: str


def described() -> dict[str, list[Setting]]:
    if unlisted := set(_descendants(Settings)) - TITLES.keys() - NOT_LISTED:
        raise SystemExit(f"SECTIONS, in docs/make/settings.py, lacks {unlisted}")
    return {
        title: [
            Setting(
                prefix + name, FOLLOWING.get((kind, name), "{}").format(_default(field)), _meaning(kind, name)
            )
            for kind in kinds
            for name in inspect.get_annotations(kind)
            if (field := kind.model_fields.get(name))
        ]
        for title, (prefix, kinds) in SECTIONS.items()
    }


def _descendants(kind: type[Settings]) -> Iterator[type[Settings]]:
    for child in kind.__subclasses__():
        yield from (child, *_descendants(child))


def _docstrings(kind: type[Settings]) -> dict[str, str]:
    [definition] = ast.parse(inspect.getsource(kind)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(under.value).split())
        for field, under in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(under, ast.Expr)
    }


def _meaning(kind: type[Settings], name: str) -> str:
    """A field that only has another default means what it does in the class above."""
    owners = (owner for owner in kind.__mro__ if name in getattr(owner, "model_fields", ()))
    if not (text := next(filter(None, (_docstrings(owner).get(name) for owner in owners)), None)):
        raise SystemExit(f"{kind.__name__}.{name} needs a docstring under it, which says what it does")
    text = re.sub(r"docs/((?:\w+/)?([\w-]+)\.md(?:#[\w-]+)?)", r"[\2](../\1)", text)
    text = text.replace("../reference/", "")
    for part in _parts(kind.model_fields[name].annotation):
        if get_origin(part) is Literal and not all(f"`{choice}`" in text for choice in get_args(part)):
            text += " One of " + ", ".join(f"`{choice}`" for choice in get_args(part)) + "."
        elif title := TITLES.get(part):
            text += f" See [{title}](#{title.lower().replace(' ', '-')})."
    return text.replace("|", r"\|")


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _default(field: FieldInfo) -> str:
    """As YAML takes it."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, Settings):
        return "unset" if value is None else ""
    return "`" + re.sub(r'"|\.0\b', "", json.dumps(value)) + "`"
