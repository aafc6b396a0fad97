"""Copies a rig's finished results, and nothing large, to where they are committed."""

import shutil
from pathlib import Path

from nibble.experiment.study.rig import QUANTIZER_REPORT, Rig
from nibble.system import files

RECORDS = (
    "memory.json",
    "memory-glm52.json",
    "final_plan.json",
    "referee.json",
    "figures/mario.gif",
    "plan.json",
)
# A stage's last product says that it finished.
STAGES = {"sft": "adapter", "rl": "evaluation.json"}
LOGS = ("metrics.jsonl", "run.json", "evaluation.json")


def record(source: Path, target: Path) -> int:
    """Returns how many files it copied. What `target` has of other runs stays."""
    Rig(source)  # Refuses a folder with nothing in it.
    copies = {path: path for name in RECORDS for path in _found(source, name)}
    copies |= {Path("quantization.json"): path for path in _found(source, QUANTIZER_REPORT, "")}
    for stage, last_product in STAGES.items():
        for finished in _found(source, f"{stage}/{last_product}"):
            logs = (finished.with_name(name) for name in LOGS)
            copies |= {log: log for log in logs if (source / log).is_file()}
    for copy, original in copies.items():
        with files.atomic_path(target / copy) as draft:
            shutil.copyfile(source / original, draft)
    return len(copies)


def _found(source: Path, name: str, depth: str = "**/") -> list[Path]:
    return [path.relative_to(source) for path in source.glob(depth + name)]
