"""Two ranks that save `results_of` each model and layout in FOLDER/jobs.json."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from tiny_models import adapted, results_of


def work(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=3))
    for name, (base, layout) in json.loads((folder / "jobs.json").read_text()).items():
        parallel = dict(zip(("tp", "ep", "etp"), layout, strict=True))
        results = results_of(adapted(base, targets=("all-linear",), parallel=parallel))
        if rank == 0:
            save_file(results, folder / f"{name}.safetensors")


if __name__ == "__main__":
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]),), 2, start_method="fork")
