"""nibble from Python. Keyword arguments that are not named are settings, as in a YAML file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from nibble.api.eval_settings import EvalSettings
from nibble.api.generation import GenerateSettings, answer, read_conversations
from nibble.api.launch import launch_rl, launch_sft
from nibble.api.tasks import Factory, Given, Rewards, describe, open_task
from nibble.data import read_chats
from nibble.data.evaluation import read_both
from nibble.data.sources import open_evaluation, open_source
from nibble.errors import Refusal
from nibble.experiment.settings import RlCommandSettings
from nibble.quantization.settings import MergeMethod, Method, RoundingSettings
from nibble.train.run.job import Job
from nibble.train.settings import SftSettings

Place = str | os.PathLike[str]
Data = Place | Iterable[Mapping[str, Any]]
"""A file, a Hub name, a list of rows or a `datasets.Dataset`."""


def quantize(
    source: Place,
    target: Place,
    *,
    format: Literal["modelopt", "compressed-tensors"] = "modelopt",
    pack: Literal["experts", "all"] | None = None,
    rounding: Method = "nearest",
    calibration: Place | None = None,
    **settings: Any,
) -> Path:
    """Writes an NVFP4 copy of a model, and returns its folder."""
    from nibble.quantization import jobs

    _require_one_of("format", format, ("modelopt", "compressed-tensors"))
    _require_one_of("pack", pack, ("experts", "all", None))
    how = _rounding(rounding, calibration, settings)
    jobs.quantize(_name("source", source), folder := _place("target", target), format, pack, how)
    return folder


def sft(
    base: Place,
    data: Data,
    out: Place,
    *,
    eval_data: Data | None = None,
    adapter: Place | None = None,
    fresh: bool = False,
    **settings: Any,
) -> Path:
    """Fine-tunes a LoRA on the chats of `data`, and returns the adapter's folder."""
    job = _job(
        base, out, adapter, fresh, data=(rows := open_source(data)), eval_data=open_evaluation(eval_data)
    )
    parsed = SftSettings.parse(settings)
    launch_sft(job, read_both(read_chats, rows, job.eval_data), parsed)
    return job.out / "adapter"


def rl(
    base: Place,
    reward: Rewards = None,
    data: Data | None = None,
    out: Place | None = None,
    *,
    eval_data: Data | None = None,
    adapter: Place | None = None,
    fresh: bool = False,
    sampler: str | None = None,
    reward_weights: Sequence[float] | None = None,
    tools: Sequence[Given] | None = None,
    environment_factory: Factory = None,
    **settings: Any,
) -> Path:
    """Trains a LoRA by RL, and returns the adapter's folder.

    `reward` is a function, an environment's class, `FILE.py:NAME`, a list of those, `mario` or
    `sighted-mario`. An environment may need neither `reward` nor `data`, but every run needs `out`.
    """
    parsed = RlCommandSettings.parse(settings)
    if out is None:
        raise Refusal("give out=, the folder to write; the third argument is the data")
    if not isinstance(sampler, str | None):
        raise Refusal(f"sampler must be a URL or sglang, not {sampler!r:.60}")
    rows = {"data": None if data is None else open_source(data), "eval_data": open_evaluation(eval_data)}
    job = _job(
        base, out, adapter, fresh, sampler=sampler, reward=describe(reward, environment_factory), **rows
    )
    task = open_task(
        reward,
        job.data,
        parsed,
        eval_data=job.eval_data,
        reward_weights=reward_weights,
        tools=tools,
        environment_factory=environment_factory,
    )
    launch_rl(job, task, parsed)
    return job.out / "adapter"


def evaluate(
    base: Place,
    reward: Rewards = None,
    data: Data | None = None,
    *,
    adapter: Place | Sequence[Place] | None = None,
    reward_weights: Sequence[float] | None = None,
    tools: Sequence[Given] | None = None,
    environment_factory: Factory = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Compares one adapter or several with their base, and returns what `nibble eval --json` prints.

    A task is given as to `rl`. With none, `data` holds chats, and the figure is their loss.
    """
    parsed, base = EvalSettings.parse(settings), _name("base", base)
    given = adapter if isinstance(adapter, list | tuple) else [adapter] if adapter else []
    adapters = [_place("adapter", each) for each in given]
    for number, folder in enumerate(adapters):
        if not folder.is_dir():
            raise Refusal(f"there is no adapter folder {folder}")
        if any(map(folder.samefile, adapters[:number])):
            raise Refusal(f"the adapter {folder} is given twice")
    rows = None if data is None else open_source(data, split="train" if parsed.held_out else "test")
    task, chats = None, []
    if any(part is not None for part in (reward, reward_weights, tools, environment_factory)):
        parts: dict[str, Any] = {"tools": tools, "environment_factory": environment_factory}
        task = open_task(reward, rows, parsed, reward_weights=reward_weights, **parts)
    elif rows:
        chats = read_chats(rows)
    else:
        raise Refusal("give a task to play, or chats as data to take a loss on")
    from nibble.api.evaluation import compare
    from nibble.api.trials import ChatTrial, TaskTrial

    trial = partial(TaskTrial, task, parsed) if task else partial(ChatTrial, chats, parsed)
    return compare(base, adapters, parsed, trial)


def generate(
    base: Place,
    prompts: Sequence[str | Sequence[Mapping[str, str]]],
    *,
    adapter: Place | None = None,
    samples: int = 1,
    temperature: float = 0.0,
    max_tokens: int = 256,
    seed: int = 0,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: str | Sequence[str] | None = None,
    **settings: Any,
) -> list[list[str]]:
    """`samples` answers to each prompt, which is a user's message or a conversation.

    The template's settings are those that the adapter was trained with, unless they are given.
    `model` and `engine` are as in training.
    """
    settings |= {"samples": samples, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    asked = GenerateSettings.parse(settings | {"top_k": top_k, "top_p": top_p, "stop": stop})
    conversations, folder = read_conversations(prompts), _place("adapter", adapter) if adapter else None
    return answer(_name("base", base), folder, conversations, asked)


def export(
    base: Place,
    adapter: Place,
    out: Place,
    *,
    consumer: Literal["peft", "sglang"] = "peft",
    merge: Literal["bf16", "nvfp4"] | None = None,
    rounding: MergeMethod | None = None,
    calibration: Place | None = None,
    **settings: Any,
) -> Path:
    """Writes an adapter as PEFT or SGLang loads it, or with `merge` a whole model, and returns its folder."""
    from nibble.checkpoint.export import export_adapter
    from nibble.quantization import jobs

    _require_one_of("consumer", consumer, ("peft", "sglang"))
    _require_one_of("merge", merge, ("bf16", "nvfp4", None))
    places = _name("base", base), _place("adapter", adapter), _place("out", out)
    how = _rounding(rounding, calibration, settings)
    if merge and consumer != "peft":
        raise Refusal("consumer is for an adapter and merge for a whole model: give one of them")
    if merge:
        jobs.merge(*places, merge, how)
    elif how.chosen:
        raise Refusal(f"{how.chosen} is for merge='nvfp4'; an adapter is written as it is")
    else:
        export_adapter(*places, consumer)
    return places[2]


def _rounding(
    rounding: MergeMethod | None, calibration: Place | None, others: dict[str, Any]
) -> RoundingSettings:
    file = None if calibration is None else _place("calibration", calibration)
    return RoundingSettings.parse(others | {"rounding": rounding, "calibration": file})


def _require_one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise Refusal(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _name(what: str, place: Any) -> str:
    if not isinstance(place, str | os.PathLike) or "\0" in (name := os.fsdecode(place)):
        raise Refusal(f"{what} must be a path, not {place!r:.60}")
    return name


def _place(what: str, place: Any) -> Path:
    return Path(os.path.expanduser(_name(what, place)))  # noqa: PTH111 (Path raises on an unknown user)


def _job(base: Place, out: Place, adapter: Place | None, fresh: bool, **others: Any) -> Job:
    start = _place("adapter", adapter) if adapter else None
    return Job(_name("base", base), _place("out", out), start, fresh, **others)
