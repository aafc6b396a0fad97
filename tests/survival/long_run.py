"""Watches the resident memory of a 2,000-step RL run on Mario.

    python tests/survival/long_run.py RECORD.json

The learning rate is too low to settle on one plan, so the emulator's cache fills and has to evict.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from nibble.system.files import write_json
from nibble.system.provenance import provenance

STEPS, EVERY = 2000, 200
NIBBLE = [sys.executable, "-m", "nibble"]
SHAPE = "{num_hidden_layers: 1, first_k_dense_replace: 0, hidden_size: 64, moe_intermediate_size: 32}"

with tempfile.TemporaryDirectory() as folder:
    subprocess.run([*NIBBLE, "base", "--out=base", f"--set=shape={SHAPE}"], cwd=folder, check=True)
    subprocess.run(
        [*NIBBLE, "quantize", "base", "packed", "--pack=all", "--rounding=nearest"], cwd=folder, check=True
    )
    settings = [f"--steps={STEPS}", "--set=lr=1e-7", "--set=max_tokens=49", "--set=save_seconds=30"]
    run = subprocess.Popen(
        [*NIBBLE, "rl", "--model=packed", "--task=mario", "--out=rl", *settings], cwd=folder
    )
    log, resident_mb = Path(folder, "rl/metrics.jsonl"), {}
    while run.poll() is None:
        step = log.read_bytes().count(b"\n") // EVERY * EVERY if log.exists() else 0
        if step and step not in resident_mb:
            resident_mb[step] = round(psutil.Process(run.pid).memory_info().rss / 1e6)
        time.sleep(0.5)
if run.returncode:
    sys.exit(run.returncode)
print(resident_mb)
write_json(Path(sys.argv[1]), {"format_version": 1, **provenance(), "resident_mb_by_step": resident_mb})
