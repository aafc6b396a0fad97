"""The time of the rig `glm52-one-gpu`, estimated from its settings, its plan and two recorded jobs."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nibble.experiment.runs import Runs
from nibble.memory import fit
from nibble.memory.planner import GB, host_plan, offloaded_bytes, offloaded_lora_bytes
from nibble.memory.setup import read_setup

RIGS = Path(__file__).parents[2] / "workflow/rigs"
LORA_CROSSINGS = 12
"""In a step: forward, backward, its gradient, two norms, and AdamW's four tensors in and three out."""


def one_gpu_estimate(jobs: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """None until both jobs have run at their whole shapes."""
    rows = {
        row["job"]: row for row in jobs if row["status"] == 0 and "offloaded_layers" not in row["command"]
    }
    if not ((sft := rows.get("sft-glm52")) and (rl := rows.get("rl-12gb"))):
        return None
    rig = Runs(RIGS, {"rig": "glm52-one-gpu"}).rig
    setup = replace(read_setup("glm52", rig.rl, rig.rl.micro_batch_tokens), least_cache=True)
    setup = fit.with_offload_chosen(setup, fit.GPUS["H100"] - fit.GPU_RESERVE)
    experts, rate = setup.architecture.experts, sft["host_to_gpu_gb_per_second"] * GB
    assert experts
    lora = sum(offloaded_lora_bytes(setup))
    update = sft["step_seconds"] + LORA_CROSSINGS * lora / rate
    over_floor = rl["sampling_seconds"] * rl["host_to_gpu_gb_per_second"] / rl["fetched_gb"]
    chosen = experts.topk / experts.count
    shares = chosen, 1 - (1 - chosen) ** (rig.rl.groups * rig.rl.group_size)
    tokens = [share * (sum(offloaded_bytes(setup)) + lora / 2) / rate * over_floor for share in shares]
    return {
        "rig": rig,
        "host_gb": sum(host_plan(setup)) / GB,
        "update_seconds": update,
        "over_floor": over_floor,
        "shares": shares,
        "token_seconds": tokens,
        "sft_hours": rig.sft.steps * update / 3600,
        "step_minutes": (minutes := [(rig.rl.max_tokens * each + update) / 60 for each in tokens]),
        "arm_hours": [rig.rl.steps * each / 60 for each in minutes],
    }
