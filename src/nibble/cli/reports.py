"""`nibble report` and `record`."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()


@commands.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A rig's folder, or one training folder.")],
    reference: Annotated[
        bool,
        typer.Option("--reference", help="FOLDER holds rigs: rebuild each, and the README.md beside FOLDER."),
    ] = False,
    html: Annotated[
        bool, typer.Option("--html", help="With --reference, write each report.html too.")
    ] = False,
) -> None:
    """Draw the figures and judge the published claims, from logs alone."""
    from nibble.experiment.study.build import HTML, report_reference, report_rig
    from nibble.experiment.study.tables import refereed

    if reference:
        print(f"Results:      {report_reference(folder, html)}")
        return
    result = report_rig(folder)
    rig = result.rig
    for claim in result.claims:
        if claim.measured:
            print(f"{claim.id}: {claim.verdict} ({claim.measured})")
    if curve := result.pictures.get("reward"):
        print(f"Reward curve: {curve.path}")
    elif curve := result.pictures.get("sft"):
        print(f"Loss curve:   {curve.path}")
    if rig.gif:
        print(f"GIF:          {rig.gif}")
    print(f"Report:       {folder / HTML}")
    if rig.main.referee:
        print(f"{refereed(rig.main.referee)}.")
    elif rig.plan:
        print("nes-py's verdict on the final plan is not on record.")


@commands.command()
def record(
    folder: Annotated[Path, typer.Argument(help="A rig's folder.")],
    out: Annotated[Path, typer.Argument(help="Where its record is kept.")],
) -> None:
    """Copy the logs of a rig's finished runs, without checkpoints, for committing."""
    from nibble.experiment.study.record import record

    print(f"Copied {record(folder, out)} files to {out}")
