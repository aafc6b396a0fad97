"""Quantizing and merging a whole model, by any of the ways to round."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from nibble.checkpoint.convert import plan_packing
from nibble.checkpoint.export import plan_merge
from nibble.checkpoint.names import Pack, module_of
from nibble.checkpoint.rewrite import Rewrite
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.quantization.grid import search
from nibble.quantization.merging import ByChance
from nibble.quantization.settings import RoundingSettings
from nibble.system.progress import notice

LEAST_KEPT = 0.8


def quantize(
    model: str | Path, target: Path, layout: str, pack: Pack | None, settings: RoundingSettings
) -> dict[str, Any]:
    """Writes an NVFP4 copy of `model`, and returns the report that it leaves in `target`."""
    settings = RoundingSettings.parse(dict(settings) | {"rounding": settings.rounding or "nearest"})
    if settings.rounding == "stochastic":
        raise Refusal("stochastic rounding is for a merge; choose nearest, search or calibrated")
    _require_file(settings)
    plan = plan_packing(model, target, layout, pack)
    if settings.rounding != "nearest" and not any(map(plan.rounds, plan.packed)):
        raise Refusal(
            f"{model} is in NVFP4 already, so there is nothing to round; start from its unpacked model"
        )
    plan = _rounded_by(plan, settings)
    try:
        read_architecture(plan.source.config)
    except Refusal as refusal:
        notice(f"warning: nibble can pack this model, but not train it: {refusal}")
    return plan.write(target, "quantize")


def merge(
    model: str | Path, adapter: Path, target: Path, into: Literal["bf16", "nvfp4"], settings: RoundingSettings
) -> dict[str, Any]:
    """Writes `model` with the update added, and warns if rounding lost much of it."""
    if into == "bf16" and settings.chosen:
        raise Refusal(f"{settings.chosen} is for a merge into nvfp4, not bf16")
    _require_file(settings)
    plan = plan_merge(model, adapter, target, into)
    if into == "nvfp4":
        try:
            plan = _rounded_by(plan, settings)
        except Refusal as refusal:
            if settings.chosen:
                raise
            notice(f"This merge is stochastic, and its effect is not measured, since {refusal}.")
            plan = _rounded_by(plan, settings.model_copy(update={"rounding": "stochastic"}))
    report = plan.write(target, "merge")
    if loss := _loss(report, into):
        notice(f"warning: {loss}; export without --merge, and serve the adapter apart")
        if "kl" in report and not settings.calibration:
            notice(
                "That was measured on the model's own text, where the adapter may hardly act. "
                "To judge it on your task, give --calibration the file that you trained on."
            )
    return report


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
