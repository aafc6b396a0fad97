"""Quantizes SmolLM2, shows it the form of an answer by SFT, and teaches it the task by RL.

    python run.py FOLDER [--bf16] [--seed N]

The task is to name the largest of three numbers. All data is made here.
"""

import argparse
import json
import random
from pathlib import Path

import nibble

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """The reward. It has TRL's signature, and `answer` is a column of the data."""
    return [float(text.strip() == right) for text, right in zip(completions, answer, strict=True)]


def write_data(folder: Path) -> tuple[Path, Path]:
    """SFT's answers are any of the three numbers, so all that RL gains, it gains from the reward."""
    chance = random.Random(0)
    triples = list(dict.fromkeys(tuple(chance.sample(range(10, 100), 3)) for _ in range(2200)))

    def question(numbers: tuple[int, ...]) -> str:
        return "Largest of {}, {}, {}?".format(*numbers)

    rows = {
        "sft.jsonl": [{"prompt": question(t), "completion": str(chance.choice(t))} for t in triples[:200]],
        "rl.jsonl": [{"prompt": question(t), "answer": str(max(t))} for t in triples[200:]],
    }
    for name, lines in rows.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "sft.jsonl", folder / "rl.jsonl"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bf16", action="store_true", help="leave the base unquantized")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=40, help="of RL")
    options = parser.parse_args()
    folder, seed = options.folder, options.seed
    folder.mkdir(parents=True, exist_ok=True)
    demonstrations, prompts = write_data(folder)

    base = MODEL if options.bf16 else folder / "nvfp4"
    if not options.bf16 and not (folder / "nvfp4").exists():
        nibble.quantize(MODEL, base)
    warm = nibble.sft(base, demonstrations, folder / "sft", steps=10, seed=seed)
    settings = {"groups": 8, "group_size": 8, "max_draws": 2, "max_tokens": 4, "held_out": 0.1}
    adapter = nibble.rl(
        base, correct, prompts, folder / "rl", adapter=warm, steps=options.steps, seed=seed, **settings
    )

    evaluation = json.loads((folder / "rl" / "evaluation.json").read_text())
    before, after = (evaluation[when]["reward_mean"] for when in ("before", "after"))
    print(f"Held-out accuracy: {before:.1%} after SFT, {after:.1%} after RL. The adapter is {adapter}.")


if __name__ == "__main__":
    main()
