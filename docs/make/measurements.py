"""The records under results/reference/, and the ways in which the measurements page writes a number."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from one_gpu import one_gpu_estimate

from nibble.report.measures import has_fallen, interval, last_tenth

RECORDS = Path(__file__).parents[2] / "results/reference"


def record(name: str) -> dict[str, Any]:
    return json.loads((RECORDS / name).read_text(encoding="utf-8")) | {"file": name}


def log(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (RECORDS / name).read_text(encoding="utf-8").splitlines()]


def final_rewards(arm: str, seeds: Iterable[int]) -> np.ndarray:
    logs = (log(f"{arm}/seed{seed}/rl/metrics.jsonl") for seed in seeds)
    return np.array([last_tenth(np.array([line["reward_mean"] for line in lines])) for lines in logs])


def where(rows: Iterable[dict[str, Any]], **wanted: Any) -> list[dict[str, Any]]:
    """The rows with these values. There must be some, or a table would be empty without a word."""
    if found := [row for row in rows if all(row[key] == value for key, value in wanted.items())]:
        return found
    raise LookupError(f"no row of the record has {wanted}")


def only(rows: Iterable[dict[str, Any]], **wanted: Any) -> dict[str, Any]:
    [row] = where(rows, **wanted)
    return row


def fixed(number: float, places: int = 0) -> str:
    return f"{number:,.{places}f}"


def percent(share: float, places: int = 0) -> str:
    return f"{share:.{places}%}"


def digits(number: float, count: int = 2) -> str:
    return f"{number:.{count}g}".replace("e-0", "e-")


def span(numbers: Iterable[float], places: int = 2) -> str:
    low, *_, high = sorted(2 * list(numbers))
    return " to ".join(dict.fromkeys(fixed(end, places) for end in (low, high)))


def over(rows: Iterable[dict[str, float]], top: str, bottom: str) -> list[float]:
    return [row[top] / row[bottom] for row in rows]


def machine(hardware: dict[str, Any]) -> str:
    if "gpu" in hardware:
        return f"one {hardware['gpu']}"
    threads = {None: "", 1: ", on one thread"}.get(hardware.get("threads"), ", on {threads} threads")
    return f"{hardware['cpu']} with {hardware['cores']} cores{threads.format(**hardware)}"


READERS = {each.__name__: each for each in (record, log, final_rewards, one_gpu_estimate)}
FILTERS = {
    each.__name__: each
    for each in (where, only, fixed, percent, digits, span, over, machine, mean, last_tenth, has_fallen)
}
FILTERS["interval"] = lambda differences: interval(list(differences))
