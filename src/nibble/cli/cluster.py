"""`nibble fetch` and `slurm-rl`."""

from pathlib import Path
from typing import Annotated

import typer

from nibble.errors import Refusal

commands = typer.Typer()

MODEL_HELP = "A model folder or a Hub name."


@commands.command()
def fetch(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new folder.")],
    layers: Annotated[int | None, typer.Option(min=1, help="Keep this many layers, as a copy.")] = None,
    vocabulary: Annotated[
        int | None, typer.Option(min=1, help="Keep this many tokens: the special ones and the commonest.")
    ] = None,
    packed: Annotated[
        bool | None, typer.Option("--packed/--unpacked", help="Refuse a model that is not, or is, in NVFP4.")
    ] = None,
) -> None:
    """Download a model, and link its files into a folder that a node with no internet can read."""
    from nibble.experiment.cluster.fetch import fetch_model

    fetch_model(model, target, layers, packed, vocabulary)
    print(f"Wrote {target}")


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def slurm_rl(
    context: typer.Context,
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
    out: Annotated[Path, typer.Option(help="The folder to write, with the sampler's log.")],
    gpus: Annotated[int, typer.Option(min=1, help="The trainer's process ranks.")] = 1,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting.")
    ] = None,
    save_minutes: Annotated[int, typer.Option(min=1, help="Stop this long before the time limit.")] = 10,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The sampler's.  [default: by the job's number]")
    ] = None,
) -> None:
    """In a Slurm job of two nodes, run `nibble rl` here and `nibble serve` on the other.

    Further arguments go to `nibble rl`.
    """
    from nibble.experiment.cluster.two_nodes import run_on_two_nodes
    from nibble.experiment.runs import as_overrides
    from nibble.train.rl.command_settings import RlCommandSettings

    if any(argument.partition("=")[0] == "--sampler" for argument in context.args):
        raise Refusal("this starts a sampler of its own; `nibble rl --sampler` uses one that is running")
    settings = RlCommandSettings.load(config, overrides or ())
    served = settings.model_dump(mode="json", exclude_unset=True, include={"lora", "sglang"})
    serve = [f"--model={model}", *as_overrides(served)]
    rl = [f"--model={model}", f"--out={out}", f"--gpus={gpus}", *context.args]
    rl += [*([f"--config={config}"] if config else []), *(f"--set={one}" for one in overrides or ())]
    raise typer.Exit(run_on_two_nodes(serve, rl, out, gpus, save_minutes, port))
