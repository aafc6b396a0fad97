"""nibble from Python. Keyword arguments that are not named are settings, as in a YAML file."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from nibble.api.launch import Reward, launch_rl, launch_sft, open_task
from nibble.data import read_chats
from nibble.errors import Refusal
from nibble.experiment.settings import RlCommandSettings
from nibble.sampling.settings import Cuts
from nibble.train.run.job import Job
from nibble.train.settings import SftSettings, TrainSettings

Place = str | os.PathLike[str]


def quantize(
    source: Place,
    target: Place,
    *,
    format: Literal["modelopt", "compressed-tensors"] = "modelopt",
    pack: Literal["experts", "all"] | None = None,
) -> Path:
    """Writes an NVFP4 copy of a model, and returns its folder."""
    from nibble.checkpoint.convert import quantize_checkpoint

    _require_one_of("format", format, ("modelopt", "compressed-tensors"))
    _require_one_of("pack", pack, ("experts", "all", None))
    quantize_checkpoint(str(source), Path(target), format, pack)
    return Path(target)


def sft(
    base: Place,
    data: Place,
    out: Place,
    *,
    adapter: Place | None = None,
    fresh: bool = False,
    **settings: Any,
) -> Path:
    """Fine-tunes a LoRA on the chats in the file `data`, and returns the adapter's folder."""
    launch_sft(_job(base, out, adapter, fresh), read_chats(_data_file(data)), SftSettings.parse(settings))
    return Path(out, "adapter")


def rl(
    base: Place,
    reward: Reward,
    data: Place | None,
    out: Place,
    *,
    adapter: Place | None = None,
    fresh: bool = False,
    sampler: str | None = None,
    **settings: Any,
) -> Path:
    """Trains a LoRA on a reward (a function, `FILE.py:NAME` or `mario`), and returns the adapter's folder."""
    parsed = RlCommandSettings.parse(settings)
    task = open_task(reward, None if data is None else _data_file(data), parsed)
    launch_rl(_job(base, out, adapter, fresh, sampler), task, parsed)
    return Path(out, "adapter")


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
) -> list[list[str]]:
    """`samples` answers to each prompt, which is a user's message or a conversation."""
    if isinstance(prompts, str) or not prompts or min(samples, max_tokens) < 1 or temperature < 0:
        raise Refusal(
            "generate needs a list of prompts, samples and max_tokens above 0, and temperature from 0"
        )
    cuts = Cuts.parse({"top_k": top_k, "top_p": top_p, "stop": stop})
    from nibble.checkpoint import locate
    from nibble.data.template import Template
    from nibble.model.load import load_model
    from nibble.sampling import Sampling
    from nibble.sampling.engine.sampler import EmbeddedSampler
    from nibble.sampling.stops import StopStrings

    template = Template(locate(base_name := str(base)), TrainSettings().template_options)
    encoded = [
        template.prompt([{"role": "user", "content": p}] if isinstance(p, str) else p) for p in prompts
    ]
    strings = StopStrings(cuts.stop, partial(template.decode, special_tokens=True)) if cuts.stop else None
    sampling = Sampling(max_tokens, template.stop_tokens, temperature, cuts.top_k, cuts.top_p, strings)
    sampler = EmbeddedSampler(load_model(base_name, Path(adapter) if adapter else None))
    drawn = sampler.sample(encoded, samples, sampling, seed)
    return [[sampling.cut(template.decode(rollout.tokens)) for rollout in rollouts] for rollouts in drawn]


def export(base: Place, adapter: Place, out: Place, *, consumer: Literal["peft", "sglang"] = "peft") -> Path:
    """Writes an adapter in the form that PEFT or SGLang loads, and returns its folder."""
    from nibble.checkpoint.export import export_adapter

    _require_one_of("consumer", consumer, ("peft", "sglang"))
    export_adapter(str(base), Path(adapter), Path(out), consumer)
    return Path(out)


def _require_one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise Refusal(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _data_file(data: Any) -> Path:
    if not isinstance(data, str | os.PathLike):
        raise Refusal(f"data must be a file's path, not a {type(data).__name__}; save the rows as JSON Lines")
    return Path(data)


def _job(base: Place, out: Place, adapter: Place | None, fresh: bool, sampler: str | None = None) -> Job:
    return Job(str(base), Path(out), Path(adapter) if adapter else None, fresh, sampler=sampler)
