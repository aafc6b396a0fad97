"""The best weights so far: by held-out reward if any prompt is held out, and otherwise by a step's own."""

from typing import Any

from nibble.train.rl.update import Policy
from nibble.train.run.folder import Run


class Best:
    """Made before the run is entered, since it is saved and restored with it."""

    def __init__(self, run: Run, policy: Policy) -> None:
        self._run, self._policy, self._weights = run, policy, policy.snapshot()
        for (name, held), tensor in zip(run.model.trainable.items(), self._weights, strict=True):
            run.tensors[f"{name}.best"] = tensor, held.shard

    def consider(self, step: int, reward: float, is_held_out: bool) -> None:
        """`reward` was earned by the present weights, with which `step` begins."""
        best = self._run.counters.get("best")
        if not best or best.get("held_out", False) != is_held_out or reward >= best["reward_mean"]:
            self._run.counters["best"] = {"step": step, "reward_mean": reward, "held_out": is_held_out}
            for tensor, parameter in zip(self._weights, self._run.optimizer.parameters, strict=True):
                tensor.copy_(parameter.detach())

    def write(self) -> dict[str, Any]:
        with self._policy.as_it_was(self._weights):
            self._run.write_adapter("best")
        return self._run.counters["best"]
