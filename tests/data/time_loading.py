"""Times `nibble sft` and `nibble rl` of one step on large files, and takes their peak memory.

    python tests/data/time_loading.py RECORD.json

The model is tiny, so that the time is that of starting Python and reading the file.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nibble.system.files import write_json
from nibble.system.provenance import provenance

JOBS = [("sft", 1), ("sft", 100), ("sft", 1000), ("rl", 1000)]  # With megabytes.
OPTIONS = {
    "sft": ["--set=batch_size=1"],
    "rl": [
        "--task=reward.py:length",
        "--set=groups=1",
        "--set=group_size=2",
        "--set=max_tokens=2",
        "--set=evaluation_samples=0",
    ],
}
MAKE_MODEL = """
import torch
from pathlib import Path
from transformers import Qwen3Config, Qwen3ForCausalLM
from nibble.experiment.base.tokenizer import write_tokenizer
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
config = Qwen3Config(vocab_size=320, num_hidden_layers=1, head_dim=32, eos_token_id=0, **sizes)
Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained("model")
write_tokenizer(Path("model"), ["why? because"])
"""


def write_rows(file, megabytes):
    rows = size = 0
    with file.open("w") as out:
        while size < megabytes * 1e6:
            asked, answer = f"{rows} " + "why? " * 40, "because " * (50 + rows % 100)
            turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            rows, size = rows + 1, size + out.write(json.dumps({"messages": turns}) + "\n")
    return rows


def run(folder, kind, megabytes):
    """A child's peak includes that of the process which started it, so this one imports no torch."""
    rows, out = write_rows(folder / "rows.jsonl", megabytes), f"--out={kind}-{megabytes}"
    command = [
        kind,
        "--model=model",
        "--data=rows.jsonl",
        out,
        "--steps=1",
        "--set=held_out=0",
        *OPTIONS[kind],
    ]
    began = time.monotonic()
    _, status, usage = os.wait4(
        subprocess.Popen([sys.executable, "-m", "nibble", *command], cwd=folder).pid, 0
    )
    assert status == 0
    times = {"seconds": time.monotonic() - began, "cpu_seconds": usage.ru_utime + usage.ru_stime}
    figures = times | {"peak_mb": usage.ru_maxrss * 1024 / 1e6}
    return {"job": kind, "mb": megabytes, "rows": rows, **{name: round(x, 1) for name, x in figures.items()}}


with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, "-c", MAKE_MODEL], cwd=scratch, check=True)
    Path(scratch, "reward.py").write_text(
        "def length(completions, **_):\n    return list(map(len, completions))\n"
    )
    files = [run(Path(scratch), *job) for job in JOBS]
print(files)
write_json(Path(sys.argv[1]), {"format_version": 2, **provenance(), "files": files})
