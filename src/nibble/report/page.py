"""One self-contained page on a training folder, or on several side by side."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from nibble.errors import Refusal
from nibble.report import style
from nibble.report.curves import curves_png
from nibble.report.episodes import Shown, early_and_late, read_episodes
from nibble.report.logs import RunLog, read_run
from nibble.report.measures import number, tenth
from nibble.report.records import Evaluation, Unreadable, read_record
from nibble.settings import flatten
from nibble.system.files import write_text
from nibble.system.records import first_bytes, require_replaceable

BLANK = "-"


@dataclass(frozen=True)
class Subject:
    """A run that the page is about."""

    name: str
    run: RunLog
    evaluation: Evaluation
    steps: list[Shown]
    warnings: list[str]


def read_subjects(folders: Sequence[Path]) -> list[Subject]:
    """Each is named by what its path does not share with the others'."""
    paths = [folder.resolve() for folder in folders]
    for folder, path in zip(folders, paths, strict=True):
        if not (folder / "metrics.jsonl").is_file():
            raise Refusal(f"{folder} is not a training folder: it has no metrics.jsonl")
        if paths.count(path) > 1:
            raise Refusal(f"{folder} is given twice")
    shared = os.path.commonpath([path.parent for path in paths])
    return [_read(folder, str(path.relative_to(shared))) for folder, path in zip(folders, paths, strict=True)]


def summary(subjects: Sequence[Subject]) -> list[list[str]]:
    """A table, headings first, without the columns that no run has."""
    rows = [_row(subject) for subject in subjects]
    columns = dict.fromkeys(column for row in rows for column in row)
    return [list(columns), *([row.get(column, BLANK) for column in columns] for row in rows)]


def differences(subjects: Sequence[Subject]) -> list[list[str]]:
    """The inputs and settings in which runs differ, headings first. Of one run, all of them."""
    made = [_made_of(subject.run) for subject in subjects]
    rows = [[key, *(one.get(key, BLANK) for one in made)] for key in {key: 0 for one in made for key in one}]

    def differs(key: str, *values: str) -> bool:
        """A setting that one kind of run lacks is no difference. An option that one run was not given is."""
        return (
            len(set(values) - (set() if key.startswith(("template_options.", "columns.")) else {BLANK})) > 1
        )

    differing = [row for row in rows if len(made) == 1 or differs(*row)]
    return [["", *(subject.name for subject in subjects)], *differing]


def write_page(subjects: Sequence[Subject], out: Path, pictures: Mapping[str, Path] | None = None) -> None:
    """`pictures` are PNG files by caption, to show after the curves."""
    require_replaceable(out, b"<title>nibble: " in first_bytes(out, 1000))
    kinds: dict[str, dict[str, RunLog]] = {}
    for subject in subjects:
        kinds.setdefault(subject.run.record.kind, {})[subject.name] = subject.run
    environment = Environment(
        loader=PackageLoader("nibble.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, base64=lambda data: base64.b64encode(data).decode())
    page = environment.get_template("runs.html").render(
        subjects=subjects,
        summary=summary(subjects),
        differences=differences(subjects),
        curves={kind: curves_png(runs) for kind, runs in kinds.items()},
        pictures={caption: path.read_bytes() for caption, path in (pictures or {}).items()},
        early_and_late=early_and_late,
    )
    write_text(out, page.encode(errors="replace").decode())  # A text can end in half a character.


def _read(folder: Path, name: str) -> Subject:
    try:
        run = read_run(folder)
    except Unreadable as error:
        raise Refusal(str(error)) from None
    steps, fault = read_episodes(folder, run)
    evaluation, faults = Evaluation(), [run.fault, fault]
    if (file := folder / "evaluation.json").exists() and run.record.kind == "rl":
        try:
            evaluation = read_record(file, Evaluation)
        except Unreadable as error:
            faults.append(str(error))
    return Subject(name, run, evaluation, steps, [fault for fault in faults if fault])


def _row(subject: Subject) -> dict[str, str]:
    run, before, after = subject.run, subject.evaluation.before, subject.evaluation.after
    row = {"run": subject.name, "steps": str(len(run.lines))}
    if seconds := np.nansum(run.series("seconds")):
        row["minutes"] = f"{seconds / 60:.1f}"
    what, key = ("reward", "reward_mean") if run.record.kind == "rl" else ("loss", "loss")
    if len(values := style.logged(run, key)[1]):
        first, last = values[: tenth(values)].mean(), values[-tenth(values) :].mean()
        row[f"{what}, first to last tenth"] = f"{number(first)} to {number(last)}"
    if before and after:
        heading = "held-out reward" if after.held_out else "fresh samples"
        row[f"{heading}, before to after"] = f"{number(before.reward_mean)} to {number(after.reward_mean)}"
        row["samples in each"] = " and ".join(dict.fromkeys(f"{one.samples:,}" for one in (before, after)))
    if len(held_out := style.held_out(run)[1]):
        row["held-out loss, before to after"] = f"{number(held_out[0])} to {number(held_out[-1])}"
        if (step := int(style.held_out(run)[0][-1])) < len(run.lines):
            row["held-out loss, before to after"] += f", at step {step}"
    return row | _failures(run)


def _failures(run: RunLog) -> dict[str, str]:
    found, episodes = {}, run.series("tokens") / run.series("completion_tokens")
    if calls := np.nansum(run.series("tool_calls") * episodes):
        found["tool errors"] = (
            f"{np.nansum(run.series('tool_failures') * episodes) / calls:.1%} of {calls:,.0f} calls"
        )
    for what in ("groups", "episodes"):
        if dropped := np.nansum(run.series(f"dropped_{what}")):
            found[f"{what} dropped"] = f"{dropped:,.0f}"
    return found


def _made_of(run: RunLog) -> dict[str, str]:
    record = run.record
    inputs = record.model_dump(include={"model", "adapter", "data", "reward", "commit"})
    inputs |= {"teacher": record.teacher} if record.teacher else {}
    values = inputs | {f"{name}'s digest": digest for name, digest in record.digests.items()}
    values |= dict(flatten(record.settings))
    if isinstance(targets := values.get("lora.targets"), list):  # Their order means nothing.
        values["lora.targets"] = sorted(targets, key=str)
    if record.adapts_experts is False:  # Whatever the setting says, it had nothing to act on.
        values["lora.experts"] = "none"
    return {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in values.items()}
