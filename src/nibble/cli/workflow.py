"""`nibble run`."""

import importlib.util
import os
import sys
from pathlib import Path

import typer

from nibble.errors import Refusal

commands = typer.Typer()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(context: typer.Context) -> None:
    """Run the experiment's DAG in this folder. Arguments go to Snakemake.

    For example: nibble run rl --config rig=laptop seed=1 'rl={steps: 100}'
    """
    if not importlib.util.find_spec("snakemake"):
        raise Refusal("this needs Snakemake: install nibble with the extras `workflow` and `mario`")
    package = Path(__file__).parents[1]
    checkout, wheel = package.parents[1] / "workflow/Snakefile", package / "dag/workflow/Snakefile"
    snakefile = wheel if wheel.is_file() else checkout
    os.execv(
        sys.executable, [sys.executable, "-m", "snakemake", "--snakefile", str(snakefile), *context.args]
    )
