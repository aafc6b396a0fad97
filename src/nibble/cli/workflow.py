"""`nibble run`, `intervene` and `exercise`."""

import importlib.util
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from nibble.errors import Refusal
from nibble.system.extras import install_extra

commands = typer.Typer()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(context: typer.Context) -> None:
    """Run the experiment's DAG in this folder. Arguments go to Snakemake.

    For example: nibble run rl --config rig=laptop seed=1 rl.steps=100
    """
    if not importlib.util.find_spec("snakemake"):
        raise Refusal(f"this needs Snakemake: on Python 3.13 or later, {install_extra('workflow', 'mario')}")
    package = Path(__file__).parents[1]
    checkout, wheel = package.parents[1] / "Snakefile", package / "dag/Snakefile"
    snakefile = wheel if wheel.is_file() else checkout
    arguments = ["--snakefile", str(snakefile), *nest_config(context.args)]
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", *arguments])


@commands.command()
def intervene(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="An RL run that had an entropy bonus.")],
    task: Annotated[list[str], typer.Option(help="The run's, as `nibble rl` took it.")],
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    data: Annotated[str | None, typer.Option(help="The run's.")] = None,
    eval_data: Annotated[str | None, typer.Option(help="The run's.")] = None,
    at: Annotated[
        int | None,
        typer.Option(min=2, help="The step.  [default: the first identical group, and the first plateau]"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="The length of each branch.")] = 30,
) -> None:
    """Take one state of a run on with and without the entropy bonus, under Adam and under SGD."""
    from nibble.api.tasks import open_task
    from nibble.data.sources import open_evaluation, open_source
    from nibble.experiment.intervention.moments import moments, read_finished
    from nibble.system.provenance import provenance
    from nibble.system.records import holds_record, require_replaceable, write_record
    from nibble.tasks.environment import EpisodicTask
    from nibble.train.run.job import Job

    log, settings = read_finished(folder)
    if at and at > len(log.lines):
        raise Refusal(f"{folder} has {len(log.lines)} steps, and so no step {at}")
    require_replaceable(out, holds_record(out, ("states", "commit")))
    rows, eval_rows = None if data is None else open_source(data), open_evaluation(eval_data)
    if isinstance(opened := open_task(task, rows, settings, eval_data=eval_rows), EpisodicTask):
        raise Refusal("intervene is for tasks of one turn, and not for an environment")
    states = []
    if wanted := {"chosen step": at} if at else moments(log):
        from nibble.experiment.intervention.replay import intervene

        record = log.record
        with tempfile.TemporaryDirectory() as scratch:
            adapter = Path(record.adapter) if record.adapter else None
            job = Job(str(record.model), Path(scratch), adapter, data=rows, eval_data=eval_rows)
            states = intervene(job, opened, settings, log, wanted, steps)
    else:
        print("No group was identical and no plateau came, so nothing is taken on; --at names a step.")
    cost = {"cpu_seconds": round(time.process_time(), 1)}
    write_record(out, {"format_version": 1, "states": states, **cost, **provenance()})
    print(f"Wrote {out}")


@commands.command()
def exercise(
    name: Annotated[str, typer.Argument(help="largest or orders.")],
    stage: Annotated[str, typer.Argument(help="sft, or for largest, rl.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
) -> None:
    """Write the rows of one of the pretrained rig's tasks."""
    from nibble.experiment.pretrained.exercises import ROWS
    from nibble.system.files import write_text
    from nibble.system.records import first_bytes, require_replaceable

    if (name, stage) not in ROWS:
        raise Refusal(f"there is no exercise {name} {stage}; there are: {', '.join(map(' '.join, ROWS))}")
    rows = ROWS[name, stage]()
    text = "".join(json.dumps(row) + "\n" for row in rows)
    require_replaceable(out, first_bytes(out, len(text) + 1) == text.encode())
    write_text(out, text)
    print(f"Wrote {len(rows)} rows to {out}")


def nest_config(arguments: Sequence[str]) -> Iterator[str]:
    """Snakemake takes `rl={steps: 5}` after --config, and answers `rl.steps=5` with a traceback."""
    from nibble.settings import parse_override

    in_config = False
    for argument in arguments:
        if argument.startswith("--config="):
            yield "--config"
            in_config, argument = True, argument.removeprefix("--config=")
        elif argument.startswith("-"):
            in_config = argument in ("--config", "-C")
        if in_config and not argument.startswith("-"):
            key, equals, _ = argument.partition("=")
            if not equals or not re.fullmatch(r"[a-zA-Z_][\w-]*\w(\.[^.]+)*", key):
                raise Refusal(f"--config takes key=value, not {argument!r:.60}; targets go before it")
            if "." in key:
                [(key, value)] = parse_override(argument).items()
                argument = f"{key}={json.dumps(value, ensure_ascii=False)}"
        yield argument
