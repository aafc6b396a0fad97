"""What LoRAs of different shapes learn on Granite 3.1 MoE, in SFT and in RL. It chose the default.

    python loras.py FOLDER [--seeds 0 1 2] [--loras each-64 shared-outer-16 each-4]

SFT learns to write the first line of a docstring in Python's own library from the function's name, which it
never gets quite right. RL learns which of three digits is wanted, from the reward alone. Each result is added
to FOLDER/loras.json, and one that is there already is not run again.
"""

import argparse
import importlib
import inspect
import json
import random
import shutil
import time
from itertools import permutations
from pathlib import Path

import nibble
from nibble.system.provenance import provenance

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODULES = ("os", "math", "operator", "statistics", "inspect", "locale", "calendar", "shutil", "time", "heapq")
SFT = {"steps": 12, "batch_size": 8}
RL = {
    "max_step_kl": None,
    "steps": 10,
    "groups": 8,
    "group_size": 8,
    "max_tokens": 1,
    "max_draws": 1,
    "scratch_gb": 0,
}
HELD_OUT = {"sft": 24, "rl": 48}


def chat(system: str, question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def docstrings() -> list[dict]:
    rows = []
    for module in map(importlib.import_module, MODULES):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            line = (inspect.getdoc(function) or "").partition("\n")[0]
            if name[0] != "_" and line.endswith(".") and 20 <= len(line) <= 60:
                answer = {"role": "assistant", "content": line}
                rows.append({"messages": [*chat("Document.", f"{module.__name__}.{name}"), answer]})
    return rows


def digits() -> list[dict]:
    return [
        {"prompt": chat("Reply with one of the digits.", "".join(three)), "answer": three[-1]}
        for three in permutations("123456789", 3)
    ]


def last(completions: list, answer: list[str], **_: object) -> list[float]:
    return [float(said[-1]["content"] == right) for said, right in zip(completions, answer, strict=True)]


def learn(base: Path, out: Path, stage: str, lora: str, seed: int) -> dict:
    experts, _, rank = lora.rpartition("-")
    rows = docstrings() if stage == "sft" else digits()
    random.Random(0).shuffle(rows)
    data, began = rows[HELD_OUT[stage] :], time.process_time()
    common = {"eval_data": rows[: HELD_OUT[stage]], "seed": seed, "save_seconds": 10**6}
    common["lora"] = {"experts": experts, "rank": int(rank), "alpha": 64}
    if stage == "sft":
        nibble.sft(base, data, out, **common, **SFT)
    else:
        nibble.rl(base, last, data, out, **common, **RL)
    log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if stage == "sft":
        before, after = log[0]["held_out_loss_before"], log[-1]["held_out_loss"]
    else:
        evaluation = json.loads((out / "evaluation.json").read_text())
        before, after = (evaluation[when]["reward_mean"] for when in ("before", "after"))
    shutil.rmtree(out)
    steps = [line["loss" if stage == "sft" else "reward_mean"] for line in log]
    return {
        "before": before,
        "after": after,
        "steps": steps,
        "cpu_seconds": round(time.process_time() - began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--loras", nargs="+", default=["each-64", "shared-outer-16", "each-4"])
    options = parser.parse_args()
    base, file = options.folder / "nvfp4", options.folder / "loras.json"
    if not base.exists():
        nibble.quantize(MODEL, base, rounding="nearest")
    record = json.loads(file.read_text()) if file.exists() else {"sft": SFT, "rl": RL, "calls": []}
    done = [(run["stage"], run["lora"], run["seed"]) for call in record["calls"] for run in call["runs"]]
    record["calls"].append({**provenance(), "runs": (runs := [])})
    for seed in options.seeds:
        for lora in options.loras:
            for stage in ("rl", "sft"):
                if (stage, lora, seed) not in done:
                    learned = learn(base, options.folder / f"{stage}-{lora}-{seed}", stage, lora, seed)
                    runs.append({"stage": stage, "lora": lora, "seed": seed, **learned})
                    print(f"{stage} {lora} seed {seed}: {learned['before']:.4g} to {learned['after']:.4g}")
                    file.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
