"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[str, typer.Option(help="A Hugging Face folder or Hub name, NVFP4 or not.")]
OUT_HELP = "The folder to write. A run that is already there is resumed."
Adapter = Annotated[Path | None, typer.Option(help="Start from this adapter folder.")]
Steps = Annotated[int | None, typer.Option(help="Train up to this step.")]
Seed = Annotated[int | None, typer.Option(help="Decides every random choice.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start over, and set the earlier run aside.")]
Gpus = Annotated[int, typer.Option(min=1, help="Start this many processes, one on each GPU.")]
Nodes = Annotated[
    int, typer.Option(min=1, help="Span this many nodes of the Slurm job, with --gpus on each.")
]
TASK = "FILE.py:NAME[=WEIGHT]|mario|sighted-mario"
Tasks = Annotated[
    list[str],
    typer.Option(
        metavar=TASK,
        help="A reward function, an environment's class, or the game, blind or sighted. Several are summed.",
    ),
]
Tools = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py:NAME", help="A function that the model may call; may be repeated."),
]
DATA = "FILE|NAME[:SPLIT]"
EvalData = Annotated[
    str | None, typer.Option(metavar=DATA, help="Evaluate on these rows, and hold none of --data out.")
]
States = Annotated[
    Path | None, typer.Option(help="Keep saved state here, under a hash of the run, until the run ends.")
]
