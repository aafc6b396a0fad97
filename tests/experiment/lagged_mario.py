"""Runs the laptop rig with `max_lag=1` on some seeds, and records what nes-py says of each greedy plan.

python tests/experiment/lagged_mario.py RECORD.json SEED...
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from nibble.system.files import write_json
from nibble.system.provenance import provenance

record = {"format_version": 1, **provenance(), "asked": sys.argv[2:], "seeds": {}}
with tempfile.TemporaryDirectory() as folder:
    results = Path(folder, "results/runs/laptop")
    for seed in sys.argv[2:]:
        command = [sys.executable, "-m", "nibble", "run", "referee", "--config", f"seed={seed}"]
        subprocess.run([*command, "rl={max_lag: 1}"], cwd=folder, check=True)
        steps = [json.loads(line) for line in (results / "rl/metrics.jsonl").read_text().splitlines()]
        record["seeds"][seed] = {
            "referee": json.loads((results / "referee.json").read_text()),
            "after": json.loads((results / "rl/evaluation.json").read_text())["after"],
            "mean_lag": fmean(step["lag"] for step in steps),
            "first_clear": next((step["step"] for step in steps if step["clear_rate"]), None),
        }
        write_json(Path(sys.argv[1]), record)
