"""A command that runs again as several process ranks."""

import os
import sys

from nibble.system import slurm


def start_ranks(gpus: int, nodes: int = 1) -> None:
    """With several ranks, runs the same command once for each, through torchrun, and exits as they did."""
    if gpus * nodes == 1 or "LOCAL_RANK" in os.environ:
        return
    step = slurm.step_here(nodes) if nodes > 1 else None
    if nodes > 1 and not step:
        os.execvp("srun", slurm.on_each_node(nodes, [sys.executable, "-m", "nibble", *sys.argv[1:]]))
    from nibble.api.torchrun import run_on_ranks

    sys.exit(run_on_ranks(gpus, "nibble", sys.argv[1:], step))
