"""The published comparisons, with the user's own runs over the band of the recorded seeds."""

from collections.abc import Mapping

from matplotlib.axes import Axes

from nibble.experiment.study.recorded import Recorded, curve_of
from nibble.experiment.study.rig import RigFolder
from nibble.report import style
from nibble.report.logs import RunLog
from nibble.report.style import Drawing

BANDS = "Solid lines are your runs. A band spans the recorded seeds, and the dotted line is their mean."


def collapse(rig: RigFolder, recorded: Recorded) -> Drawing | None:
    if not (own := rig.lone_runs.get(("rl", "grpo-entropy"))):
        return None
    figure, (axes,) = style.panels(1, 2, (9, 3.8), sharey=True)
    bound = rig.main.run and rig.main.run.record.settings.get("max_step_kl")
    main = f"your main run, with max_step_kl={bound:g}" if bound else "your main run"
    for ax, arm, run in zip(axes, ("grpo-entropy", "dapo"), (own, rig.main.run), strict=True):
        _compare(ax, recorded, f"{rig.name}/rl", {arm: run}, {"dapo": main})
        ax.set_title(style.ARMS[arm][0])
        style.count_axis(ax, "RL step")
        style.reward_axis(ax, own, "mean reward" if ax is axes[0] else None)
    style.legend_below(figure, *axes, columns=2)
    caption = (
        "Published: GRPO with an entropy bonus collapses, and DAPO holds. "
        f"{BANDS} The main run is DAPO at the rig's own settings, which are not the recorded arm's."
    )
    if bound:
        caption += " It alone bounds its steps with max_step_kl, so it does not show that DAPO holds."
    return Drawing(figure, caption)


def precision(rig: RigFolder, recorded: Recorded) -> Drawing | None:
    if not (own := rig.lone_runs.get(("rl", "bf16"))):
        return None
    figure, ((sft, rl),) = style.panels(1, 2, (9, 3.8))
    _compare(sft, recorded, f"{rig.name}/sft", {"nvfp4": rig.sft, "bf16": rig.lone_runs.get(("sft", "bf16"))})
    _compare(rl, recorded, f"{rig.name}/rl", {"nvfp4": rig.main.run, "bf16": own})
    sft.set(title="SFT on each base", ylabel="held-out loss (nats a token)")
    rl.set_title("RL on each base")
    style.reward_axis(rl, own)
    style.count_axis(sft, "SFT step")
    style.count_axis(rl, "RL step")
    style.legend_below(figure, sft, rl)
    caption = f"Published: bf16 and NVFP4 bases train alike. {BANDS}"
    if rig.main.run and rig.main.run.record.settings.get("max_step_kl") != own.record.settings.get(
        "max_step_kl"
    ):
        caption += " Your NVFP4 run is the main one, which alone bounds its steps with max_step_kl."
    return Drawing(figure, caption)


def _compare(
    ax: Axes, recorded: Recorded, where: str, runs: Mapping[str, RunLog | None], names: Mapping[str, str] = {}
) -> None:
    for arm, run in runs.items():
        name, colour = style.ARMS[arm]
        if band := recorded.bands.get(f"{where}/{arm}"):
            label = f"recorded {name}, {band.seeds} seeds"
            ax.fill_between(
                band.steps, band.low, band.high, color=colour, alpha=0.15, linewidth=0, label=label
            )
            ax.plot(band.steps, band.mean, color=colour, linewidth=0.8, linestyle=":")
        if run:
            ax.plot(
                *curve_of(run), color=colour, linewidth=1.3, label=names.get(arm, f"your {name}"), zorder=3
            )
