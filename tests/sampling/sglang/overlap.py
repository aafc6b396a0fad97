"""Times RL steps against SGLang on the CPU, with `max_lag` at 0 and at 1. It needs root and two idle cores.

    unshare --net sh -c 'ip link set lo up && python tests/sampling/sglang/overlap.py RECORD.json'

A first run sets `updates` so that training takes about as long as sampling. Then the two lags take turns.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from nibble.doctor.small_model import write_small_model
from nibble.system.files import write_json
from nibble.system.processes import ProcessTree
from nibble.system.provenance import provenance

ROUNDS, STEPS = 2, 6
NIBBLE = [sys.executable, "-m", "nibble"]
ENV = {**os.environ, "NIBBLE_SGLANG_KEY": secrets.token_hex(24), "OMP_NUM_THREADS": "1"}
SETTINGS = {"lora.rank": 8, "group_size": 16, "max_tokens": 48, "evaluation_samples": 0, "held_out": 0}
REWARD = "def noise(completion_ids, **_):\n    return [sum(ids) % 101 for ids in completion_ids]\n"


def run(folder, **changes):
    """The medians of the steps after the first."""
    command = [*NIBBLE, "rl", f"--model={folder}/nvfp4", f"--out={folder}/rl", "--fresh", f"--steps={STEPS}"]
    command += [f"--task={folder}/reward.py:noise", f"--data={folder}/prompts.jsonl"]
    command += ["--sampler=http://127.0.0.1:30000", "--set=model.device=cpu"]
    command += [f"--set={key}={value}" for key, value in (SETTINGS | changes).items()]
    subprocess.run(command, env=ENV, check=True)
    steps = [json.loads(line) for line in (folder / "rl/metrics.jsonl").read_text().splitlines()]
    figures = {name: median(s[name] for s in steps[1:]) for name in steps[0] if name.endswith("seconds")}
    print(found := {**changes, **figures, "load_average": round(os.getloadavg()[0], 2)}, flush=True)
    return found


with tempfile.TemporaryDirectory() as name:
    model = write_small_model(folder := Path(name), "cpu")
    (folder / "reward.py").write_text(REWARD)
    (folder / "prompts.jsonl").write_text('{"prompt": "yes no"}\n')
    serve = [*NIBBLE, "serve", f"--model={model}", "--set=lora.rank=8"]
    serve.append(f"--set=sglang.python={Path(__file__).absolute().parent / 'cpu/python'}")
    with (folder / "server.log").open("wb") as log, ProcessTree(serve, env=ENV, stdout=log, stderr=log):
        trial = run(folder, max_lag=0, updates=4)
        updates = max(round(4 * trial["sampling_seconds"] / trial["update_seconds"]), 1)
        runs = [run(folder, max_lag=lag, updates=updates) for _ in range(ROUNDS) for lag in (0, 1)]
alone, together = (median(run["seconds"] for run in runs if run["max_lag"] == lag) for lag in (0, 1))
print(f"A step takes {together / alone:.2f} of the time.")
record = {"settings": SETTINGS, "trial": trial, "runs": runs, "ratio": round(together / alone, 3)}
write_json(Path(sys.argv[1]), {"format_version": 1, **provenance(), **record})
