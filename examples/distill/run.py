"""How much of what four bits cost a model does distillation from its own parent win back?

    python run.py TRAIN.txt UNSEEN.txt --out FOLDER

It rounds the model to nearest and with calibration, distils the calibrated copy on TRAIN.txt, and prints
each one's KL from the parent on UNSEEN.txt.
"""

import argparse
import json
from pathlib import Path

import nibble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("unseen", type=Path)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--characters", type=int, default=2000, help="of one passage")
given = parser.parse_args()


def passages(file):
    text = file.read_text(encoding="utf-8")
    return [{"text": text[at : at + given.characters]} for at in range(0, len(text), given.characters)]


def distil(name, steps, **rounding):
    """The KL on the unseen text, before and after."""
    student, run = given.out / name, given.out / f"{name}-run"
    if not student.exists():
        nibble.quantize(given.model, student, pack="all", **rounding)
    settings = {"batch_size": 8, "decay": "cosine", "evaluate_every": 100, "lora": {"targets": "all-linear"}}
    data, unseen = passages(given.train), passages(given.unseen)
    nibble.distill(student, given.model, data, run, eval_data=unseen, steps=steps, **settings)
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return log[0]["held_out_loss_before"], log[-1]["held_out_loss"]


nearest, _ = distil("nearest", 1, rounding="nearest")
calibrated, distilled = distil("calibrated", given.steps, rounding="calibrated", calibration=given.train)
for name, kl in {"nearest": nearest, "calibrated": calibrated, "calibrated and distilled": distilled}.items():
    print(f"{name}: KL {kl:.4f} nats a token, {kl / nearest:.2f} of nearest's")
