"""nibble from Python. Keyword arguments that are not named are settings, as in a YAML file."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nibble.api.checkpoints import export, quantize
from nibble.api.eval_settings import EvalSettings
from nibble.api.generation import answer
from nibble.api.launch import launch_distill, launch_dpo, launch_rl, launch_sft
from nibble.api.load_settings import LoadSettings
from nibble.api.ranks import on_ranks, starts_ranks
from nibble.api.tasks import Factory, Given, Rewards, describe, open_task
from nibble.data.chats import Chat, open_chats
from nibble.data.pairs import open_pairs
from nibble.data.sources import open_evaluation, open_source
from nibble.errors import Refusal
from nibble.sampling.generation import GenerateSettings, Sample, read_conversations
from nibble.system.model_places import require_adapter, require_model
from nibble.system.places import Place, as_name, as_path
from nibble.system.progress import timed
from nibble.train.distill.data import open_rows
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.run.job import Callback, Job
from nibble.train.run.stored import as_begun
from nibble.train.settings import DistillSettings, DpoSettings, SftSettings

if TYPE_CHECKING:
    from nibble.api.model import Model

__all__ = ["distill", "dpo", "evaluate", "export", "generate", "load", "quantize", "rl", "sft"]

Data = Place | Iterable[Mapping[str, Any]]
"""A file, a Hub name, a list of rows or a `datasets.Dataset`."""


def load(base: Place, adapter: Place | None = None, *, gpus: int = 1, **settings: Any) -> "Model":
    """A model to sample from, score with and train, with a new LoRA or with `adapter`."""
    parsed, folder = LoadSettings.parse(settings), None if adapter is None else as_path("adapter", adapter)
    if folder:
        require_adapter(folder)
    require_model(as_name("base", base))
    if starts_ranks(gpus):
        from nibble.api.model_on_ranks import ModelOnRanks

        return cast("Model", ModelOnRanks(as_name("base", base), folder, parsed, gpus))
    from nibble.api.model import Model

    return Model(as_name("base", base), folder, parsed)


def sft(
    base: Place,
    data: Data,
    out: Place,
    *,
    eval_data: Data | None = None,
    adapter: Place | None = None,
    fresh: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    gpus: int = 1,
    **settings: Any,
) -> Path:
    """Fine-tunes a LoRA on the chats of `data`, and returns the adapter's folder."""
    if starts_ranks(gpus):
        return on_ranks(sft, locals())
    job = _job(base, out, adapter, fresh, callbacks, eval_data, data=(rows := open_source(data)))
    parsed = SftSettings.parse(settings)
    parsed = parsed if fresh else as_begun(parsed, "sft", job.out)
    with timed("sft"):
        launch_sft(job, open_chats(rows, job.eval_data, parsed.columns), parsed)
    return job.out / "adapter"


def dpo(
    base: Place,
    data: Data,
    out: Place,
    *,
    eval_data: Data | None = None,
    adapter: Place | None = None,
    fresh: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    gpus: int = 1,
    **settings: Any,
) -> Path:
    """Trains a LoRA on the preferences of `data`, and returns the adapter's folder."""
    if starts_ranks(gpus):
        return on_ranks(dpo, locals())
    job = _job(base, out, adapter, fresh, callbacks, eval_data, data=(rows := open_source(data)))
    parsed = DpoSettings.parse(settings)
    parsed = parsed if fresh else as_begun(parsed, "dpo", job.out)
    with timed("dpo"):
        launch_dpo(job, open_pairs(rows, job.eval_data, parsed.columns), parsed)
    return job.out / "adapter"


def distill(
    base: Place,
    teacher: Place,
    data: Data,
    out: Place,
    *,
    eval_data: Data | None = None,
    adapter: Place | None = None,
    fresh: bool = False,
    callbacks: Callback | Sequence[Callback] = (),
    gpus: int = 1,
    **settings: Any,
) -> Path:
    """Trains a LoRA to say what `teacher` would, and returns the adapter's folder.

    The teacher is a model, an adapter of `base`, or the URL of a server. `data` holds prompts or chats.
    """
    if starts_ranks(gpus):
        return on_ranks(distill, locals())
    named = expanduser(as_name("teacher", teacher))  # noqa: PTH111 (a Path would spoil a URL)
    job = _job(
        base, out, adapter, fresh, callbacks, eval_data, data=(rows := open_source(data)), teacher=named
    )
    parsed = DistillSettings.parse(settings)
    parsed = parsed if fresh else as_begun(parsed, "distill", job.out)
    with timed("distill"):
        launch_distill(job, *open_rows(rows, job.eval_data, parsed))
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
    callbacks: Callback | Sequence[Callback] = (),
    sampler: str | None = None,
    reward_weights: Sequence[float] | None = None,
    tools: Sequence[Given] | None = None,
    environment_factory: Factory = None,
    loss: Given | None = None,
    gpus: int = 1,
    **settings: Any,
) -> Path:
    """Trains a LoRA by RL, and returns the adapter's folder.

    `reward` is a function, an environment's class, `FILE.py:NAME`, a list of those, or the name of a task
    that comes with nibble. An environment may need neither `reward` nor `data`, but every run needs `out`.
    """
    if starts_ranks(gpus):
        return on_ranks(rl, locals())
    if loss is not None:  # A function's name is kept, so that the run is not resumed without it.
        settings["loss"] = getattr(loss, "__name__", "function") if callable(loss) else loss
    parsed = RlCommandSettings.parse(settings)
    if out is None:
        raise Refusal("give out=, the folder to write; the third argument is the data")
    if not isinstance(sampler, str | None):
        raise Refusal(f"sampler must be a URL or sglang, not {sampler!r:.60}")
    rows, task_name = None if data is None else open_source(data), describe(reward, environment_factory)
    job = _job(base, out, adapter, fresh, callbacks, eval_data, data=rows, sampler=sampler, reward=task_name)
    parsed = parsed if fresh else as_begun(parsed, "rl", job.out)
    task = open_task(
        reward,
        job.data,
        parsed,
        eval_data=job.eval_data,
        reward_weights=reward_weights,
        tools=tools,
        environment_factory=environment_factory,
    )
    with timed("rl"):
        launch_rl(replace(job, loss=loss) if callable(loss) else job, task, parsed)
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
    gpus: int = 1,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Compares one adapter or several with their base, and returns what `nibble eval --json` prints.

    A task is given as to `rl`. With none, `data` holds chats, and the metric is their loss.
    """
    if starts_ranks(gpus):
        return on_ranks(evaluate, locals())
    parsed, base = EvalSettings.parse(settings), as_name("base", base)
    given = adapter if isinstance(adapter, list | tuple) else [adapter] if adapter else []
    adapters = [as_path("adapter", each) for each in given]
    for number, folder in enumerate(adapters):
        require_adapter(folder)
        if any(map(folder.samefile, adapters[:number])):
            raise Refusal(f"the adapter {folder} is given twice")
    rows = None if data is None else open_source(data, split="train" if parsed.held_out else "test")
    task = None
    chats: Sequence[Chat] = []
    if any(part is not None for part in (reward, reward_weights, tools, environment_factory)):
        parts: dict[str, Any] = {"tools": tools, "environment_factory": environment_factory}
        task = open_task(reward, rows, parsed, reward_weights=reward_weights, **parts)
    elif rows:
        chats = open_chats(rows, None, parsed.columns)
    else:
        raise Refusal("give a task to play, or chats as data to take a loss on")
    with closing(task) if task else nullcontext():
        require_model(base)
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
    min_p: float = 0.0,
    stop: str | Sequence[str] | None = None,
    logprobs: bool = False,
    gpus: int = 1,
    **settings: Any,
) -> list[list[str]] | list[list[Sample]]:
    """`samples` answers to each prompt, which is a user's message or a conversation.

    An answer is text, or with `logprobs` a `Sample`, which has its tokens and their log-probabilities too.
    The template's settings are those that the adapter was trained with, unless they are given.
    `model` and `engine` are as in training.
    """
    if starts_ranks(gpus):
        return on_ranks(generate, locals())
    settings |= {"samples": samples, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    asked = GenerateSettings.parse(settings | {"top_k": top_k, "top_p": top_p, "min_p": min_p, "stop": stop})
    conversations, folder = read_conversations(prompts), as_path("adapter", adapter) if adapter else None
    groups = answer(as_name("base", base), folder, conversations, asked)
    return groups if logprobs else [[sample.text for sample in group] for group in groups]


def _job(
    base: Place,
    out: Place,
    adapter: Place | None,
    fresh: bool,
    callbacks: Any,
    eval_data: Data | None,
    **others: Any,
) -> Job:
    others["eval_data"] = open_evaluation(eval_data)
    listed = (
        tuple(callbacks) if isinstance(callbacks, list | tuple) else (callbacks,) * (callbacks is not None)
    )
    for callback in listed:
        if not callable(callback):
            raise Refusal(f"a callback must be a function of a step's log, not {callback!r:.60}")
    start = as_path("adapter", adapter) if adapter else None
    return Job(as_name("base", base), as_path("out", out), start, fresh, callbacks=listed, **others)
