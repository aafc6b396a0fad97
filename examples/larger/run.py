"""Quantizes SmolLM2, shows it the form of an answer by SFT, and teaches it the task by RL.

    python run.py FOLDER [--bf16] [--seed N] [--merge]

The task is to name the largest of three numbers. All data is made here.
"""

import argparse
import json
import random
import subprocess
import sys
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import nibble

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 4
COMPARED_WITH_PEFT = 32
UNSEEN = 400


def question(numbers: list[int]) -> str:
    return "Largest of {}, {}, {}?".format(*numbers)


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """The reward. It has TRL's signature, and `answer` is a column of the data."""
    return [float(text.strip() == str(right)) for text, right in zip(completions, answer, strict=True)]


def write_data(folder: Path) -> tuple[Path, Path, list[list[int]]]:
    """SFT's answers are any of the three numbers, so all that RL gains, it gains from the reward."""
    chance = random.Random(0)
    # No three numbers come twice, in any order, so what is held out is new.
    triples = [chance.sample(t, 3) for t in chance.sample(list(combinations(range(10, 100), 3)), 2200)]
    rows = {
        "sft.jsonl": [{"prompt": question(t), "completion": str(chance.choice(t))} for t in triples[:200]],
        "rl.jsonl": [{"prompt": question(t), "answer": str(max(t))} for t in triples[200:]],
    }
    for name, lines in rows.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    seen = set(map(frozenset, triples))
    others = [
        t for t in (chance.sample(range(10, 100), 3) for _ in range(2 * UNSEEN)) if frozenset(t) not in seen
    ]
    return folder / "sft.jsonl", folder / "rl.jsonl", others[:UNSEEN]


def compare_merges(
    base: str | Path, warm: Path, adapter: Path, prompts: Path, unseen: list[list[int]]
) -> None:
    """Merges the adapter into NVFP4 in each way, and scores the results on prompts that are in no file."""

    def score(model: str | Path, adapter: Path | None = None) -> float:
        answers = nibble.generate(model, list(map(question, unseen)), adapter=adapter, max_tokens=MAX_TOKENS)
        return sum(correct([text for [text] in answers], [str(max(t)) for t in unseen])) / len(unseen)

    before, after = score(base, warm), score(base, adapter)
    figures: dict[str, Any] = {"samples": len(unseen), "after_sft": before, "after_rl": after}
    print(f"Right on {len(unseen)} new prompts: {before:.1%} after SFT, {after:.1%} after RL.")
    ways: dict[str, Any] = {
        "nearest": {"rounding": "nearest"},
        "stochastic": {"rounding": "stochastic"},
        "prompts": {"calibration": prompts},
        "own-text": {"rounding": "calibrated"},
    }
    for name, options in ways.items():
        if not (merged := prompts.with_name(f"merged-{name}")).exists():
            nibble.export(base, adapter, merged, merge="nvfp4", **options)
        report = json.loads((merged / "quantization_report.json").read_text())
        overall = {key: value for key, value in report.items() if key not in ("layers", "modules")}
        figures[name] = {"right": score(merged), "report": overall}
        print(f"{merged}: {figures[name]['right']:.1%}.")
    prompts.with_name("merges.json").write_text(json.dumps(figures, indent=2) + "\n")


def compare_with_peft(base: str | Path, adapter: Path, prompts: list[str]) -> None:
    """transformers cannot read NVFP4, so PEFT gets what `nibble dequantize` makes of such a base."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ours = [answer for [answer] in nibble.generate(base, prompts, adapter=adapter, max_tokens=MAX_TOKENS)]
    with TemporaryDirectory(dir=adapter.parent) as scratch:
        if base != MODEL:
            unpacked = Path(scratch, "bf16")
            subprocess.run([sys.executable, "-m", "nibble", "dequantize", base, unpacked], check=True)
            base = unpacked
        tokenizer: Any = AutoTokenizer.from_pretrained(base, padding_side="left")
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), adapter
        )
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
    theirs = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    for prompt, our, their in zip(prompts, ours, theirs, strict=True):
        if our != their:
            sys.exit(f"To {prompt!r} nibble answers {our!r}, and PEFT {their!r}.")
    print(f"PEFT gives the same answers to {len(prompts)} prompts.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bf16", action="store_true", help="leave the base unquantized")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30, help="of RL")
    parser.add_argument("--merge", action="store_true", help="also merge the adapter into NVFP4")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    demonstrations, prompts, unseen = write_data(folder)

    base = MODEL if options.bf16 else folder / "nvfp4"
    if not options.bf16 and not (folder / "nvfp4").exists():
        nibble.quantize(MODEL, base, rounding="calibrated")
    # `auto` is fp32 on a CPU. One that can multiply bf16 is quicker with that.
    quick = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    common: dict[str, Any] = {"seed": options.seed, "model": {"dtype": "bf16" if quick else "auto"}}
    warm = nibble.sft(base, demonstrations, folder / "sft", steps=10, **common)
    settings: dict[str, Any] = {
        "groups": 8,
        "group_size": 8,
        "max_draws": 2,
        "max_tokens": MAX_TOKENS,
        "held_out": 0.1,
    }
    adapter = nibble.rl(
        base, correct, prompts, folder / "rl", adapter=warm, steps=options.steps, **common, **settings
    )

    evaluation = json.loads((folder / "rl" / "evaluation.json").read_text())
    before, after = (evaluation[when]["reward_mean"] for when in ("before", "after"))
    count = evaluation["after"]["samples"]
    print(f"Right on {count} held-out prompts: {before:.1%} after SFT, {after:.1%} after RL.")
    print(f"The adapter is {adapter}.")
    if options.merge:
        compare_merges(base, warm, adapter, prompts, unseen)
    if find_spec("peft"):
        lines = prompts.read_text().splitlines()[:COMPARED_WITH_PEFT]
        compare_with_peft(base, adapter, [json.loads(line)["prompt"] for line in lines])
    else:
        print("Install peft, and the same command also checks the adapter there.")


if __name__ == "__main__":
    main()
