"""The tables that the HTML report and the results page both show. Every cell is plain text."""

from dataclasses import dataclass

import numpy as np

from nibble.experiment.study.rig import RigFolder
from nibble.report import measures
from nibble.report.logs import RunLog
from nibble.report.measures import number
from nibble.report.records import Evaluation, RefereeRecord, Sampled

BLANK = "-"
SAMPLES_SHOWN = 6


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    note: str = ""


def tables(rig: RigFolder) -> list[Table]:
    return [table for table in (_seeds(rig), _arms(rig), _sources(rig)) if table.rows]


def refereed(referee: RefereeRecord) -> str:
    if referee.flag:
        return f"{referee.engine} saw the flag on {referee.level} (x = {referee.x})"
    return f"{referee.engine} did not see the flag on {referee.level}: the plan ends at x = {referee.x}"


def samples(run: RunLog) -> list[tuple[int, str]]:
    """Steps and their best samples, spread evenly over those logged."""
    texts = [(line["step"], line["best_sample"]) for line in run.lines if line.get("best_sample") is not None]
    picks = np.linspace(0, len(texts) - 1, min(SAMPLES_SHOWN, len(texts))).round().astype(int)
    return [texts[pick] for pick in picks]


def _seeds(rig: RigFolder) -> Table:
    outcomes = [rig.main] if rig.main.run or rig.main.evaluation or rig.main.referee else []
    outcomes += rig.repeats
    rows: list[tuple[str, ...]] = []
    for outcome in outcomes:
        run, evaluation, referee = outcome.run, outcome.evaluation or Evaluation(), outcome.referee
        rows.append(
            (
                BLANK if outcome.seed is None else str(outcome.seed),
                "no log" if run is None else f"{len(run.lines)}{', cut off' if run.fault else ''}",
                _sampled(evaluation.before),
                _sampled(evaluation.after),
                number(evaluation.greedy.reward) if evaluation.greedy else BLANK,
                refereed(referee) if referee else BLANK,
            )
        )
    flags = [o.referee.flag for o in outcomes if o.referee and o.referee.engine == "nes-py"]
    return Table(
        "RL on each seed",
        ("seed", "steps", "mean reward before RL", "after RL", "greedy reward", "greedy plan, replayed"),
        rows,
        f"nes-py saw the flag on {sum(flags)} of {len(outcomes)} seeds." if flags and rig.repeats else "",
    )


def _sampled(sampled: Sampled | None) -> str:
    if sampled is None:
        return BLANK
    if sampled.clear_rate is None:
        return f"{number(sampled.reward_mean)} ({sampled.samples} samples)"
    cleared = round(sampled.clear_rate * sampled.samples)
    return f"{number(sampled.reward_mean)} ({cleared} of {sampled.samples} clear)"


def _arms(rig: RigFolder) -> Table:
    rows: list[tuple[str, ...]] = []
    for arm, planned in rig.study.plan.items():
        runs = rig.study.runs(arm)
        rows.append(
            (
                arm,
                f"{len(runs)} of {len(planned)}",
                ", ".join(
                    number(measures.last_tenth(runs[seed].reward)) if seed in runs else BLANK
                    for seed in planned
                ),
                str(sum(bool(measures.plateaus(run)) for run in runs.values())) if runs else BLANK,
                str(sum(bool(measures.find_collapse(run)) for run in runs.values())) if runs else BLANK,
                measures.count_interval(sum(map(measures.fell, runs.values())), len(runs)) if runs else BLANK,
            )
        )
    columns = ("arm", "whole logs", "reward in the last tenth, by seed", "with a plateau", "with a collapse")
    note = "A run fell if its last tenth is under half of its best tenth."
    if rig.quantization:
        note += f" Relative error of the NVFP4 weights against bf16: {rig.quantization.relative_error:.2%}."
    return Table("Arms of the study", (*columns, "fell"), rows, note)


def _sources(rig: RigFolder) -> Table:
    parts: dict[str, list[RunLog | None]] = {
        "SFT": [rig.sft],
        "RL": [outcome.run for outcome in (rig.main, *rig.repeats)],
        "study": [run for runs in rig.study.logs.values() for run in runs.values()],
        "sweep": [run for runs in rig.sweep.values() for run in runs.values()],
    }
    rows: list[tuple[str, ...]] = []
    for part, runs in parts.items():
        if records := [run.record for run in runs if run]:
            commits = {record.commit or "unknown" for record in records}
            machines = {str(r.hardware.get("gpu") or r.hardware.get("cpu", "unknown")) for r in records}
            rows.append((part, ", ".join(sorted(commits)), ", ".join(sorted(machines))))
    for part, memory in (("memory", rig.memory), ("memory of GLM-5.2", rig.full_memory)):
        if memory:
            rows.append((part, memory.commit or "unknown", memory.device))
    return Table("What made the records", ("records", "commit", "hardware"), rows)
