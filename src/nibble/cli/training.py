"""`nibble sft`, `dpo`, `distill` and `rl`. Each checks what it can before torch loads."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from nibble.cli.flags import (
    DATA,
    OUT_HELP,
    Adapter,
    Config,
    EvalData,
    Fresh,
    Gpus,
    Model,
    Nodes,
    Overrides,
    Seed,
    States,
    Steps,
    Tasks,
    Tools,
)
from nibble.cli.ranks import start_ranks
from nibble.errors import Refusal
from nibble.system.model_places import require_model
from nibble.system.progress import before_ranks, is_first_rank, timed
from nibble.system.terminal import inert, unbreakable_output

commands = typer.Typer()


def training_job(command: Callable[..., None]) -> Callable[..., None]:
    """It is timed from before its imports, and no failure to print ends it. Ranks speak for their parent."""

    @wraps(command)
    def run(**flags: Any) -> None:
        trains_here = flags["gpus"] * flags["nodes"] == 1 or "LOCAL_RANK" in os.environ
        work = timed(command.__name__) if trains_here else before_ranks()
        with unbreakable_output(), nullcontext() if flags.get("show") else work:
            command(**flags)

    return run


@commands.command()
@training_job
def sft(
    model: Model,
    data: Annotated[
        str,
        typer.Option(metavar=DATA, help="Chats: JSON Lines, JSON, CSV, Parquet, or a data set on the Hub."),
    ],
    out: Annotated[Path | None, typer.Option(help=OUT_HELP)] = None,
    eval_data: EvalData = None,
    adapter: Adapter = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: Gpus = 1,
    nodes: Nodes = 1,
    states: States = None,
    show: Annotated[
        int | None,
        typer.Option(min=1, help="Instead of training, show the trained tokens of this many chats."),
    ] = None,
) -> None:
    """Fine-tune a LoRA on chats."""
    from nibble.api.launch import launch_sft
    from nibble.data.chats import open_chats
    from nibble.data.sources import open_evaluation, open_source
    from nibble.train.run.job import Job
    from nibble.train.run.stored import as_begun
    from nibble.train.settings import SftSettings

    settings = SftSettings.load(config, overrides or (), steps=steps, seed=seed)
    settings = as_begun(settings, "sft", out, states, gpus * nodes) if out and not fresh else settings
    rows, eval_rows = open_source(data), open_evaluation(eval_data)
    chats = open_chats(rows, eval_rows, settings.columns)
    if show:
        require_model(model)
        from nibble.checkpoint import locate
        from nibble.train.template import training_template

        template = training_template(locate(model, weights=False), settings, chats)
        print(inert("\n\n".join(map(template.show, chats[:show]))))
        return
    if not out:
        raise Refusal("give --out, the folder to write")
    start_ranks(gpus, nodes)
    launch_sft(Job(model, out, adapter, fresh, states, data=rows, eval_data=eval_rows), chats, settings)
    if is_first_rank():
        print(f"Wrote {out / 'adapter'}")


@commands.command()
@training_job
def dpo(
    model: Model,
    data: Annotated[
        str, typer.Option(metavar=DATA, help="Rows of chosen and rejected, and mostly a prompt.")
    ],
    out: Annotated[Path | None, typer.Option(help=OUT_HELP)] = None,
    eval_data: EvalData = None,
    adapter: Adapter = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: Gpus = 1,
    nodes: Nodes = 1,
    show: Annotated[
        int | None,
        typer.Option(min=1, help="Instead of training, show the trained tokens of this many pairs."),
    ] = None,
) -> None:
    """Train a LoRA on preferences, by direct preference optimization."""
    from nibble.api.launch import launch_dpo
    from nibble.data.pairs import open_pairs
    from nibble.data.sources import open_evaluation, open_source
    from nibble.train.run.job import Job
    from nibble.train.run.stored import as_begun
    from nibble.train.settings import DpoSettings

    settings = DpoSettings.load(config, overrides or (), steps=steps, seed=seed)
    settings = as_begun(settings, "dpo", out, gpus=gpus * nodes) if out and not fresh else settings
    rows, eval_rows = open_source(data), open_evaluation(eval_data)
    pairs = open_pairs(rows, eval_rows, settings.columns)
    if show:
        require_model(model)
        from nibble.checkpoint import locate
        from nibble.train.template import training_template

        template = training_template(locate(model, weights=False), settings)
        sides = (side for pair in pairs[:show] for side in vars(pair).items())
        chats = (replace(chat, origin=f"{chat.origin}, {name}") for name, chat in sides)
        print(inert("\n\n".join(map(template.show, chats))))
        return
    if not out:
        raise Refusal("give --out, the folder to write")
    start_ranks(gpus, nodes)
    launch_dpo(Job(model, out, adapter, fresh, data=rows, eval_data=eval_rows), pairs, settings)
    if is_first_rank():
        print(f"Wrote {out / 'adapter'}")


@commands.command()
@training_job
def distill(
    model: Model,
    teacher: Annotated[
        str,
        typer.Option(
            metavar="MODEL|ADAPTER|URL",
            help="A model with the same tokenizer, an adapter of --model, or an OpenAI-compatible server.",
        ),
    ],
    data: Annotated[str, typer.Option(metavar=DATA, help="Prompts for the student to answer, or chats.")],
    out: Annotated[Path, typer.Option(help=OUT_HELP)],
    eval_data: EvalData = None,
    adapter: Adapter = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: Gpus = 1,
    nodes: Nodes = 1,
) -> None:
    """Train a LoRA to say what a teacher would."""
    from nibble.api.launch import launch_distill
    from nibble.data.sources import open_evaluation, open_source
    from nibble.train.distill.data import open_rows
    from nibble.train.run.job import Job
    from nibble.train.run.stored import as_begun
    from nibble.train.settings import DistillSettings

    settings = DistillSettings.load(config, overrides or (), steps=steps, seed=seed)
    settings = settings if fresh else as_begun(settings, "distill", out, gpus=gpus * nodes)
    rows, eval_rows = open_source(data), open_evaluation(eval_data)
    opened, settings = open_rows(rows, eval_rows, settings)
    start_ranks(gpus, nodes)
    job = Job(model, out, adapter, fresh, data=rows, eval_data=eval_rows, teacher=teacher)
    launch_distill(job, opened, settings)
    if is_first_rank():
        print(f"Wrote {out / 'adapter'}")


@commands.command()
@training_job
def rl(
    model: Model,
    task: Tasks,
    out: Annotated[Path, typer.Option(help=OUT_HELP)],
    data: Annotated[
        str | None, typer.Option(metavar=DATA, help="The prompts, or an environment's rows.")
    ] = None,
    eval_data: EvalData = None,
    tool: Tools = None,
    adapter: Adapter = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: Gpus = 1,
    nodes: Nodes = 1,
    sampler: Annotated[
        str | None, typer.Option(metavar="URL|sglang", help="Sample from a running SGLang, or start one.")
    ] = None,
    loss: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="Your own loss of each token.")
    ] = None,
    states: States = None,
    plan: Annotated[
        Path | None, typer.Option(help="Where Mario's greedy plan goes.  [default: OUT/final_plan.json]")
    ] = None,
) -> None:
    """Train a LoRA by reinforcement learning: DAPO unless the settings say otherwise."""
    from nibble.api.launch import launch_rl
    from nibble.api.tasks import describe, open_task
    from nibble.data.sources import open_evaluation, open_source
    from nibble.train.rl.command_settings import RlCommandSettings
    from nibble.train.run.job import Job
    from nibble.train.run.stored import as_begun

    settings = RlCommandSettings.load(config, overrides or (), steps=steps, seed=seed, loss=loss)
    settings = settings if fresh else as_begun(settings, "rl", out, states, gpus * nodes)
    rows, eval_rows = None if data is None else open_source(data), open_evaluation(eval_data)
    opened = open_task(task, rows, settings, eval_data=eval_rows, tools=tool)
    start_ranks(gpus, nodes)
    job = Job(model, out, adapter, fresh, states, sampler, rows, describe(task), eval_rows)
    evaluation = launch_rl(job, opened, settings, plan)
    if is_first_rank():
        if (before := evaluation["before"]) and (after := evaluation["after"]):
            name = "Held-out reward" if after["held_out"] else "Mean reward"
            means = f"{before['reward_mean']:.4g} before, {after['reward_mean']:.4g} after"
            counts = before["samples"], after["samples"]
            over = f"{counts[1]:,} sample{'s' * (counts[1] != 1)} each"
            if counts[0] != counts[1]:
                over = "{:,} and {:,} samples, since some were dropped".format(*counts)
            print(f"{name}: {means}, over {over}")
        print(f"Wrote {out / 'adapter'}")
