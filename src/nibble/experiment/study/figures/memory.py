"""Resident weights and training peak, for bf16, two NVFP4 layouts and one."""

from matplotlib.axes import Axes

from nibble.experiment.study.rules import PUBLISHED_GB
from nibble.report import style
from nibble.report.measures import number
from nibble.report.records import Memory
from nibble.report.style import Drawing

NAMES = {"bf16": "bf16", "two-layouts": "NVFP4, two layouts", "one-layout": "NVFP4, one layout"}
BAR = 0.36


def memory(record: Memory | None) -> Drawing | None:
    if record is None:
        return None
    largest = max(v.measured_weights_gb or v.planned_weights_gb or 0 for v in record.variants)
    unit, scale = ("GB", 1) if largest >= 1 else ("MB", 1000)
    figure, ((ax,),) = style.panels(1, 1, (7, 3.5))
    names = []
    for row, variant in enumerate(record.variants):
        weights = variant.measured_weights_gb, variant.planned_weights_gb
        peak = variant.measured_peak_gb, variant.planned_peak_gb
        _bar(ax, row - BAR / 2, *weights, scale, unit, style.BLUE, "resident weights")
        _bar(ax, row + BAR / 2, *peak, scale, unit, style.ORANGE, "training peak")
        name = NAMES[variant.name] + ("\n(emulated)" if variant.emulated else "")
        if record.full_size and variant.name in PUBLISHED_GB:
            name += f"\npublished: {PUBLISHED_GB[variant.name]:.0f} GB"
        names.append(name)
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    ax.margins(x=0.28)
    ax.set_xlabel(f"memory ({unit})")
    ax.set_title(_ratio(record), fontsize=9, color=style.GREY)
    subject = "one rank of GLM-5.2" if record.full_size else "the rig's model"
    device = "the CPU" if record.device == "cpu" else record.device
    figure.suptitle(f"Memory of {subject} on {device}", fontsize=10)
    style.legend_below(figure, ax)

    setting = [f"{record.tokens} tokens"] if record.tokens else []
    setting += [f"{name} {size}" for name, size in record.layout.items() if size > 1]
    return Drawing(
        figure,
        f"Memory of {subject} on {', '.join([device, *setting])}. Solid bars are measured."
        + (
            " Hatched bars are the planner's arithmetic."
            if any(bar.get_hatch() for bar in ax.patches)
            else ""
        )
        + ("" if record.full_size else " This size does not decide the memory claim."),
    )


def _bar(
    ax: Axes,
    y: float,
    measured: float | None,
    planned: float | None,
    scale: int,
    unit: str,
    colour: str,
    label: str,
) -> None:
    if measured is not None:
        bar = ax.barh(y, measured * scale, BAR * 0.92, color=colour, label=label)
        ax.bar_label(bar, [f"{number(measured * scale)} {unit}"], padding=3, fontsize=8)
    elif planned is not None:
        bar = ax.barh(y, planned * scale, BAR * 0.92, color="white", edgecolor=colour, hatch="////")
        if colour == style.BLUE:
            bar.set_label("computed, not measured")
        ax.bar_label(bar, [f"{number(planned * scale)} {unit}, computed"], padding=3, fontsize=8)


def _ratio(record: Memory) -> str:
    sizes = {variant.name: variant.measured_weights_gb for variant in record.variants}
    two, one = sizes.get("two-layouts"), sizes.get("one-layout")
    ours = f"{two / one:.2f} measured, " if two and one else ""
    published = PUBLISHED_GB["two-layouts"] / PUBLISHED_GB["one-layout"]
    return f"Weights, two layouts over one: {ours}{published:.2f} published for GLM-5.2"
