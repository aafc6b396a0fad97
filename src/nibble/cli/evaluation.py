"""`nibble eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from nibble.cli.flags import DATA, TASK, Config, Gpus, Model, Overrides, Seed, Tools
from nibble.cli.ranks import start_ranks
from nibble.system.progress import is_first_rank

commands = typer.Typer()


@commands.command("eval")
def evaluate(
    model: Model,
    adapter: Annotated[list[Path] | None, typer.Option(help="An adapter folder; may be repeated.")] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar=TASK, help="As in `nibble rl`; may be repeated."),
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar=DATA, help="The task's rows, or with no task, chats.")
    ] = None,
    tool: Tools = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Play at least this many episodes.  [default: 64 groups]")
    ] = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    gpus: Gpus = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects, not tables.")] = False,
) -> None:
    """Compare adapters with their base: by reward on a task, or by loss on chats."""
    from nibble import api
    from nibble.api.eval_settings import EvalSettings
    from nibble.system.terminal import only_results_on_stdout

    settings = EvalSettings.load(config, overrides or (), seed=seed, evaluation_samples=samples)
    start_ranks(gpus)
    given = settings.model_dump(exclude_unset=True)
    with only_results_on_stdout():
        results = api.evaluate(model, task or None, data, adapter=adapter, tools=tool, **given)
    from nibble.report.comparison_text import describe

    if is_first_rank():
        print(json.dumps(results, indent=2, allow_nan=False) if as_json else describe(results))
