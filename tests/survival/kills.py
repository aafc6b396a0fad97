"""Kills SFT, RL and quantize at random moments, reruns them, and compares with a run left alone.

    python tests/survival/kills.py KILLS [RECORD.json]

Each command is forked from this process, so that the moments fall in the work and not in the imports.
Saves are brief, so every other kill waits from its moment for the next one.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import chdir
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import psutil
import torch._dynamo  # noqa: F401
from transformers import PreTrainedTokenizerFast  # noqa: F401

import nibble.checkpoint.convert
import nibble.experiment.base.pretraining
import nibble.memory
import nibble.train.rl.loop  # noqa: F401
from nibble.cli import app
from nibble.system import files
from nibble.system.provenance import provenance

SHAPE = (
    "{num_hidden_layers: 2, first_k_dense_replace: 1, hidden_size: 64, intermediate_size: 64, index_topk: 4}"
)
TRAINING = [
    "--model",
    "packed",
    "--out",
    "out",
    "--steps=6",
    "--set=save_seconds=0",
    "--set=lora.rank=8",
    "--set=lr=0.01",
]
COMMANDS = {
    "sft": ["sft", *TRAINING, "--data", "chats.jsonl", "--set=batch_size=4"],
    "rl": [
        "rl",
        *TRAINING,
        "--task",
        "reward.py:length",
        "--data",
        "prompts.jsonl",
        "--set=max_tokens=4",
        "--set=evaluation_samples=0",
    ],
    "quantize": ["quantize", "base", "out", "--pack", "all", "--rounding=nearest"],
}


def is_saving():
    """The episodes are written just before each save, and would draw every kill that waits for one."""
    drafts = [*Path().glob("out/.*.draft*"), *Path().glob("out/state/.*.draft*"), *Path().glob("out.partial")]
    return any(not draft.name.startswith(".samples") for draft in drafts)


def run(command, kill_after=None, await_a_save=False):
    """Returns whether the kill came in time."""
    if not (child := os.fork()):
        for stream in (1, 2):
            os.dup2(os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        try:
            app(command, standalone_mode=False)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if kill_after is not None:
        time.sleep(kill_after)
        while await_a_save and not is_saving() and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.0002)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), Path("output.log").read_text()[-3000:]
    return status != 0


def outcome():
    """Every product but the record of who made it, with the timings left out of the log."""
    kept = [path for path in Path("out").rglob("*") if path.is_file() and "state" not in path.parts]
    found = {
        str(p): p.read_bytes()
        for p in kept
        if p.name != "run.json" and not any(part[0] == "." for part in p.parts)
    }
    if log := found.get("out/metrics.jsonl"):
        found["out/metrics.jsonl"] = [
            {
                k: v
                for k, v in json.loads(line).items()
                if not k.endswith(("seconds", "_per_second", "peak_gb"))
            }
            for line in log.splitlines()
        ]
    return found


def prepare():
    chats = [{"prompt": f"count to {n}", "completion": " ".join(map(str, range(n + 1)))} for n in range(12)]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": chat["prompt"]}) + "\n" for chat in chats))
    Path("reward.py").write_text("def length(completions, **_):\n    return [len(c) for c in completions]\n")
    run(["base", "--out", "base", "--data", "chats.jsonl", "--steps=2", f"--set=shape={SHAPE}"])
    run(["quantize", "base", "packed", "--pack", "all", "--rounding=nearest"])


def drill(name, kills, moments):
    command, tally, began = COMMANDS[name], Counter(), time.monotonic()
    run(command)
    duration, expected = time.monotonic() - began, outcome()
    while tally["kills"] < kills:
        files.remove(Path("out"))
        if not run(command, moments.uniform(0, duration), await_a_save=tally["kills"] % 2):
            duration *= 0.9  # The machine has got less busy.
            continue
        tally["kills"] += 1
        tally["during_a_save"] += is_saving()
        if not (name == "quantize" and Path("out").exists()):  # That folder appears only when it is whole.
            run(command)
        tally["identical"] += outcome() == expected
    files.remove(Path("out"))
    return dict(tally)


if __name__ == "__main__":
    record, total = [Path(name).resolve() for name in sys.argv[2:]], int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare()
        shares = {name: len(range(number, total, len(COMMANDS))) for number, name in enumerate(COMMANDS)}
        tallies = {name: drill(name, kills, random.Random(name)) for name, kills in shares.items()}
    print(json.dumps(tallies))
    for path in record:
        files.write_json(path, {"format_version": 1, **provenance(), "commands": tallies})
