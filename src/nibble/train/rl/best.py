"""The best weights so far: by held-out reward if any prompt is held out, and otherwise by a step's own."""

from typing import Any

from nibble.train.run.folder import Run


class Best:
    def __init__(self, run: Run) -> None:
        self._run = run

    def consider(self, step: int, reward: float, is_held_out: bool) -> None:
        """`reward` was earned by the present weights, with which `step` begins."""
        best = self._run.counters.get("best", {})
        is_comparable = best.get("reward_mean") is not None and best.get("held_out", False) == is_held_out
        if not is_comparable or reward >= best["reward_mean"]:
            self._run.keep_best({"step": step, "reward_mean": reward, "held_out": is_held_out})

    def write(self) -> dict[str, Any] | None:
        self._run.write_best()
        return self._run.counters.get("best")
