"""The curves of one run or of several: a panel for each thing that any of them logged."""

import io
from collections.abc import Mapping
from itertools import product

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes

from nibble.report import style
from nibble.report.logs import RunLog, is_number

COLUMNS = 3
MOST_PANELS = 30
MOST_STEPS_UNSMOOTHED = 50
LOOKS = list(
    product(("-", "--", ":", "-."), (style.BLUE, style.RED, style.GREEN, style.ORANGE, style.PINK, style.SKY))
)

OUTCOMES = {
    "rl": {"reward_mean": "reward", "held_out_reward": "held-out reward"},
    "sft": {"loss": "loss (nats a token)", "held_out_loss": "held-out loss"},
    "distill": {"loss": "distance from the teacher (nats a token)", "held_out_loss": "held-out distance"},
    "dpo": {
        **{"loss": "loss", "held_out_loss": "held-out loss", "accuracy": "share of pairs ranked right"},
        **{"held_out_accuracy": "held-out share ranked right", "margin": "reward margin"},
        **{"chosen_reward": "reward of the chosen", "rejected_reward": "reward of the rejected"},
    },
}
HEALTH = {
    "entropy": "entropy (nats a token)",
    "completion_tokens": "tokens written",
    "turns": "turns",
    "truncated": "share cut off",
    "tool_error_rate": "share of tool calls that failed",
    "dropped_episodes": "episodes dropped after failures",
    "retries": "calls tried again",
    "kl": "KL from the start (nats a token)",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "clipped": "share clipped",
    "step_kl": "movement of a step (nats)",
    "seconds": "seconds a step",
}


def curves_png(runs: Mapping[str, RunLog]) -> bytes:
    """The runs are of one kind. The same logs give the same bytes."""
    titles = _panels(runs)
    columns = min(COLUMNS, len(titles))
    rows = -(-len(titles) // columns)
    with matplotlib.style.context(style.SETTINGS, after_reset=True):
        figure, axes = style.panels(rows, columns, (3.3 * columns, 2.3 * rows + 0.4))
        for ax, (key, title) in zip(axes.flat, titles.items(), strict=False):
            for number, run in enumerate(runs.values()):
                _draw(ax, run, key, *LOOKS[number % len(LOOKS)])
            ax.set_title(title)
            style.count_axis(ax, "step", ticks=5)
        for ax in axes.flat[len(titles) :]:
            ax.remove()
        if len(runs) > 1:
            looks = (LOOKS[number % len(LOOKS)] for number in range(len(runs)))
            keys = [axes.flat[0].plot([], [], dashes, color=colour)[0] for dashes, colour in looks]
            figure.legend(keys, list(runs), loc="outside upper center", ncols=min(len(runs), 4))
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
    return png.getvalue()


def running_mean(values: np.ndarray, width: int) -> np.ndarray:
    """Centred, and narrower towards the ends, so that it neither lags nor flattens the start."""
    places = np.arange(len(values))
    reach = np.minimum(width // 2, np.minimum(places, places[::-1]))
    sums = np.append(0, np.cumsum(values))
    return (sums[places + reach + 1] - sums[places - reach]) / (2 * reach + 1)


def _panels(runs: Mapping[str, RunLog]) -> dict[str, str]:
    lines = [line for run in runs.values() for line in run.lines]
    logged = dict.fromkeys(key for line in lines for key, value in line.items() if is_number(value))
    outcomes = OUTCOMES[next(iter(runs.values())).record.kind]
    for key in ("unscored_rate", "dropped_episodes", "retries"):
        if not any(line.get(key) for line in lines):
            logged.pop(key, None)
    own = {key: key for key in logged if ("/" in key or key.endswith("_rate")) and key not in HEALTH}
    own = dict(list(own.items())[: MOST_PANELS - len(outcomes) - len(HEALTH)])
    first = next(iter(outcomes))
    return {key: title for key, title in (outcomes | own | HEALTH).items() if key in logged or key == first}


def _draw(ax: Axes, run: RunLog, key: str, dashes: str, colour: str) -> None:
    steps, values = style.held_out(run) if key == "held_out_loss" else style.logged(run, key)
    if len(steps) > MOST_STEPS_UNSMOOTHED:
        ax.plot(steps, values, color=colour, linewidth=0.6, alpha=0.3)
        values = running_mean(values, len(steps) // 15)
    is_sparse = len(steps) == 1 or key.startswith("held_out")
    ax.plot(steps, values, dashes, color=colour, marker="o" if is_sparse else None, markersize=3)
