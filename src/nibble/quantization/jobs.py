"""Quantizing and merging a whole model, by any of the ways to round."""

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibble.checkpoint.convert import plan_packing
from nibble.checkpoint.export import Precision, plan_merge
from nibble.checkpoint.names import Pack, module_of
from nibble.checkpoint.rewrite import Rewrite
from nibble.checkpoint.run_inputs import data_of
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.quantization import costs
from nibble.quantization.grid import search
from nibble.quantization.merging import ByChance
from nibble.quantization.settings import CannotCalibrate, RoundingSettings
from nibble.system.progress import notice

LEAST_KEPT = 0.8
REASONABLE_SECONDS = 30 * 60
SHARE_OF_MEMORY = 0.9


def quantize(
    model: str | Path, target: Path, layout: str, pack: Pack | None, settings: RoundingSettings
) -> dict[str, Any]:
    """Writes an NVFP4 copy of `model`, and returns the report that it leaves in `target`."""
    if settings.rounding == "stochastic":
        raise Refusal("stochastic rounding is for a merge; choose nearest, search or calibrated")
    _require_file(settings)
    plan = plan_packing(model, target, layout, pack)
    only_copies = not any(map(plan.rounds, plan.packed))
    if only_copies and settings.chosen and settings.rounding != "nearest":
        raise Refusal(
            f"{model} is in four bits already, so there is nothing to round; start from its unquantized model"
        )
    try:
        read_architecture(plan.source.config)
    except Refusal as refusal:
        notice(f"warning: nibble can quantize this model, but not train it: {refusal}")
    if only_copies:
        return plan.write(target, "quantize")
    if settings.chosen:
        return _write(_rounded_by(plan, settings), target, "quantize")
    outcome = _try(lambda: _if_reasonable(plan, settings), target, "quantize")
    if isinstance(outcome, dict):
        return outcome
    searched = _rounded_by(plan, settings.model_copy(update={"rounding": "search"}))
    return _write(replace(searched, chosen_because=outcome), target, "quantize")


def merge(
    model: str | Path | None, adapter: Path, target: Path, into: Precision, settings: RoundingSettings
) -> dict[str, Any]:
    """Writes `model` with the update added, and warns if rounding lost much of it."""
    is_for_bf16 = into == "bf16" and settings.rounding in ("nearest", "stochastic")
    if into != "nvfp4" and settings.chosen and not is_for_bf16:
        raise Refusal(f"{settings.chosen} is for a merge into nvfp4, not {into}")
    _require_file(settings)
    plan = plan_merge(model, adapter, target, into)
    if into == "nvfp4":
        report = _merge_packed(plan, data_of(adapter), target, settings)
    elif into == "bf16" and settings.rounding != "nearest":
        report = replace(plan, seed=settings.seed).write(target, "merge")
    else:
        report = replace(plan, rounding="nearest", seed=None).write(target, "merge")
    if loss := _loss(report, into):
        remedy = "--merge fp32" if into == "bf16" else "no --merge, and serve the adapter apart"
        notice(f"warning: {loss}; export with {remedy}")
        if "kl" in report and not report["calibration"]["file"]:
            notice(
                "That was measured on the model's own text, where the adapter may hardly act. "
                "To judge it on your task, give --calibration the file that you trained on."
            )
    return report


def _merge_packed(
    plan: Rewrite, data: Path | None, target: Path, settings: RoundingSettings
) -> dict[str, Any]:
    """The text that the adapter was trained on is where it acts, and so keeps the most of its effect."""
    if data and not (settings.calibration or settings.rounding):
        on_data = settings.model_copy(update={"calibration": data})
        if isinstance(outcome := _try(lambda: _rounded_by(plan, on_data), target, "merge"), dict):
            return outcome
        notice(f"The merge does not calibrate on {data}, since {outcome}.")
    if settings.chosen:
        return _write(_rounded_by(plan, settings), target, "merge")
    if isinstance(outcome := _try(lambda: _rounded_by(plan, settings), target, "merge"), dict):
        return outcome
    notice(f"This merge is stochastic, and its effect is not measured, since {outcome}.")
    by_chance = _rounded_by(plan, settings.model_copy(update={"rounding": "stochastic"}))
    return replace(by_chance, chosen_because=outcome).write(target, "merge")


def _if_reasonable(plan: Rewrite, settings: RoundingSettings) -> Rewrite:
    """A calibrated plan, or a refusal that says why it is not the default here."""
    from nibble.data.vocabulary import Vocabulary
    from nibble.quantization.calibration import Calibrator

    calibrated = _rounded_by(plan, settings)
    calibrator = calibrated.rounder
    assert isinstance(calibrator, Calibrator)
    if calibrator.seconds > REASONABLE_SECONDS:
        raise Refusal(
            f"--rounding calibrated, which loses less, would take {costs.in_words(calibrator.seconds)}"
        )
    if calibrator.nbytes > SHARE_OF_MEMORY * costs.memory_bytes():
        raise Refusal(
            f"to calibrate one layer takes about {calibrator.nbytes / 1e9:.3g} GB, "
            f"and there are {costs.memory_bytes() / 1e9:.3g}"
        )
    Vocabulary(plan.source.folder)  # Without it the model writes no chats, and experts gain little.
    return replace(
        calibrated, chosen_because=f"it loses least, and takes under {REASONABLE_SECONDS // 60} minutes"
    )


def _try(calibrated: Callable[[], Rewrite], target: Path, title: str) -> dict[str, Any] | str:
    """The report, or else why calibration could not start or finish. Other faults are raised."""
    try:
        plan = calibrated()
    except Refusal as refusal:
        return str(refusal)
    try:
        return _write(plan, target, title)
    except CannotCalibrate as refusal:
        return str(refusal)
    except (torch.OutOfMemoryError, MemoryError):
        del plan
    gc.collect()
    return "calibration ran out of memory"


def _write(plan: Rewrite, target: Path, title: str) -> dict[str, Any]:
    seconds = getattr(plan.rounder, "seconds", None) or costs.band_seconds(plan)
    because = f", since {plan.chosen_because}" if plan.chosen_because else ""
    notice(f"The rounding is {plan.rounding}{because}. It should take {costs.in_words(seconds)}.")
    return plan.write(target, title)


def _rounded_by(plan: Rewrite, settings: RoundingSettings) -> Rewrite:
    if settings.rounding == "nearest":
        return plan
    if settings.rounding == "search":
        return replace(plan, rounding="search", pack_band=search)
    if settings.rounding == "stochastic":
        return replace(plan, rounding="stochastic", pack_band=search, rounder=ByChance(plan, settings.seed))
    # Megatron takes seconds to import, which the other methods need not wait for.
    from nibble.quantization.calibration import Calibrator

    try:
        architecture = read_architecture(plan.source.config)
    except Refusal as refusal:
        raise Refusal(f"calibration runs the model, and {refusal}") from None
    calibrator = Calibrator(plan, architecture, settings)
    outside = sorted(name for name in plan.packed if name not in calibrator.names)
    if settings.activation_scales and outside and plan.factors:
        raise Refusal(
            f"a merge does not calibrate {module_of(outside[0])}, so it has no activation scale for it; "
            "quantize the base with --activation-scales, and the merge keeps them"
        )
    if settings.activation_scales and outside:
        raise Refusal(f"{module_of(outside[0])} is not calibrated, so it has no activation scale")
    if searched := list(filter(plan.rounds, outside)):
        notice(f"{len(searched)} layers, such as {module_of(searched[0])}, are never run, and so get search")
    return replace(plan, rounding="calibrated", pack_band=search, rounder=calibrator)


def _require_file(settings: RoundingSettings) -> None:
    """Before a download that may take hours."""
    if (file := settings.calibration) and not file.is_file():
        raise Refusal(f"there is no calibration file {file}{': that is a folder' if file.is_dir() else ''}")


def _loss(report: dict[str, Any], into: str) -> str | None:
    if "effect_kept" in report:
        kept = report["effect_kept"]
        share = "most" if kept < 0.5 else "much"
        if kept >= LEAST_KEPT and report["kl"] > report["base"]["kl"]:
            return "rounding added more noise than the adapter has effect on the held-out text"
        return (
            f"rounding lost {share} of the adapter's effect, and kept {kept:z.0%}"
            if kept < LEAST_KEPT
            else None
        )
    if "update_kept" not in report:
        return None
    if (kept := report["update_kept"]) < 0.9:
        return f"rounding lost {'most' if kept < 0.5 else 'part'} of the update, and kept {kept:z.0%}"
    # bf16's noise is that of any model held in bf16, and stochastic steps add far less than packing did.
    is_noisy = (
        into == "nvfp4"
        and report.get("rounding") not in ("stochastic", "calibrated")
        and report["update_noise"] > 0.5
    )
    return "rounding buried the update in noise" if is_noisy else None
