"""`nibble report` and `record`."""

from pathlib import Path
from typing import Annotated

import typer

from nibble.errors import Refusal

commands = typer.Typer()


@commands.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="FOLDER", help="Training folders to compare, or one rig's.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="The page to write.  [default: FOLDER/report.html; of several, comparison.html]"),
    ] = None,
    reference: Annotated[
        bool,
        typer.Option("--reference", help="FOLDER holds rigs: rebuild each, and the README.md beside FOLDER."),
    ] = False,
    html: Annotated[
        bool, typer.Option("--html", help="With --reference, write each report.html too.")
    ] = False,
) -> None:
    """Write a page of curves and episodes, from logs alone. Of a rig, judge the published claims too."""
    from nibble.experiment.study.build import report_reference

    if reference and (len(folders) > 1 or out):
        raise Refusal("--reference takes one folder and no --out")
    if reference:
        print(f"Results:      {report_reference(folders[0], html)}")
    elif len(folders) > 1 or out or (folders[0] / "metrics.jsonl").exists():
        _report_runs(folders, out)
    else:
        _report_rig(folders[0])


def _report_runs(folders: list[Path], out: Path | None) -> None:
    from nibble.experiment.study.build import HTML
    from nibble.experiment.study.figures import draw_figures
    from nibble.experiment.study.rig import RigFolder
    from nibble.report.page import differences, read_subjects, summary, write_page
    from nibble.system.progress import notice
    from nibble.system.terminal import aligned

    subjects = read_subjects(folders)
    for subject in subjects:
        for warning in subject.warnings:
            notice(f"warning: {warning}")
    in_its_folder = len(folders) == 1 and not out
    out = out or (folders[0] / HTML if in_its_folder else Path("comparison.html"))
    has_figures = in_its_folder and subjects[0].run.record.kind in ("sft", "rl")
    pictures = draw_figures(RigFolder(folders[0])) if has_figures else {}
    curves = {"Reward curve:": pictures.pop("reward", None), "Loss curve:": pictures.pop("sft", None)}
    write_page(subjects, out, {picture.caption: picture.path for picture in pictures.values()})
    print(aligned(summary(subjects)))
    if len(subjects) > 1:
        [_, *names], *rows = differences(subjects)
        table = [["differs in", *names], *rows]
        print(f"\n{aligned(table) if rows else 'The runs have the same inputs and settings.'}\n")
    for name, curve in curves.items():
        if curve:
            print(f"{name:14}{curve.path}")
    print(f"Report:       {out}")


def _report_rig(folder: Path) -> None:
    from nibble.experiment.study.build import HTML, report_rig
    from nibble.experiment.study.tables import refereed

    result = report_rig(folder)
    rig = result.rig
    for claim in result.claims:
        if claim.measured:
            source = f", as recorded on the {claim.rig} rig" if claim.recorded else ""
            print(f"{claim.id}: {claim.verdict}{source} ({claim.measured})")
            for case in claim.cases:
                print(f"  {case.name}: {case.verdict} ({case.measured})")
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
