"""The jobs: what a user would type, and the files that they would bring."""

import json
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

TASK = '''
import asyncio, random

def sevens(completions, **_):
    return [text.count("7") / 100 for text in completions]

class Agent:
    """A prompt of 2,000 tokens, then ten turns, each answered by 600 tokens after 0.1 to 1 s."""

    def reset(self, *, seed, options):
        self.chance, self.turn = random.Random(seed), 0
        return self.words(2000), {}

    async def step(self, action):
        self.turn += 1
        self.chance.seed(action)
        await asyncio.sleep(self.chance.uniform(0.1, 1) / SHRINK)
        return self.words(600), action.count("7") / 100, self.turn == 10, False, {}

    def words(self, count):
        return "".join(f" {self.chance.randrange(WORDS)}" for _ in range(max(count // SHRINK, 1)))
'''


class Case(NamedTuple):
    job: str
    shape: str
    held_to_gb: float | None = None


@dataclass(frozen=True)
class Files:
    """Each word of their text is one token. `shrink` divides every length."""

    folder: Path
    words: int
    shrink: int

    def length(self, tokens: int) -> int:
        return max(tokens // self.shrink, 2)

    def sft(self, lengths: Iterable[int]) -> list[str]:
        chance = random.Random(0)
        chats = (
            {
                "prompt": self._text(tokens // 4, chance),
                "completion": self._text(tokens - tokens // 4, chance),
            }
            for tokens in lengths
        )
        return ["sft", self._data("chats.jsonl", chats)]

    def dpo(self, lengths: Iterable[int]) -> list[str]:
        """Each side of a pair is as one of SFT's chats."""
        chance, parts = random.Random(0), {"prompt": 1, "chosen": 3, "rejected": 3}
        pairs = (
            {name: self._text(tokens * n // 4, chance) for name, n in parts.items()} for tokens in lengths
        )
        return ["dpo", self._data("pairs.jsonl", pairs)]

    def rl(self) -> list[str]:
        chance = random.Random(1)
        prompts = ({"prompt": self._text(254, chance)} for _ in range(128))
        return ["rl", self.task("sevens"), self._data("prompts.jsonl", prompts)]

    def task(self, name: str) -> str:
        (self.folder / "task.py").write_text(f"{TASK}\nSHRINK, WORDS = {self.shrink}, {self.words}\n")
        return f"--task=task.py:{name}"

    def _text(self, tokens: int, chance: random.Random) -> str:
        return "".join(f" {chance.randrange(self.words)}" for _ in range(self.length(tokens)))

    def _data(self, name: str, rows: Iterable[dict[str, Any]]) -> str:
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return f"--data={name}"


def _set(**settings: int) -> list[str]:
    return [
        f"--steps={value}" if name == "steps" else f"--set={name}={value}" for name, value in settings.items()
    ]


def _short_chats() -> list[int]:
    chance = random.Random(2)
    return [int(chance.lognormvariate(5, 0.7)) + 8 for _ in range(400)]


JOBS: dict[str, Callable[[Files], list[str]]] = {
    "sft-defaults": lambda files: files.sft(_short_chats()) + _set(steps=8),
    "rl-defaults": lambda files: files.rl() + _set(steps=4),
    "sft-1k": lambda files: files.sft([1020] * 168),
    "dpo-1k": lambda files: files.dpo([1020] * 84) + _set(batch_size=8),
    "sft-12gb": lambda files: files.sft([1021] * 80) + _set(held_out=0),
    "rl-12gb": lambda files: (
        files.rl()
        + _set(steps=3, groups=2, group_size=8, max_tokens=files.length(64), held_out=0, evaluation_samples=0)
    ),
    "sft-235b": lambda files: files.sft([1021] * 64) + _set(batch_size=32, held_out=0),
    "sft-glm52": lambda files: files.sft([1021] * 64) + _set(batch_size=32, held_out=0),
    "sft-saving": lambda files: files.sft([1020] * 168) + _set(steps=30, save_seconds=5),
    "sft-32k": lambda files: files.sft([32_000] * 3) + _set(batch_size=1),
    "sft-262k": lambda files: files.sft([262_100] * 2) + _set(batch_size=1),
    "rl-headline": lambda files: (
        files.rl() + _set(steps=3, groups=32, group_size=8, max_tokens=files.length(512))
    ),
    "rl-reasoning": lambda files: (
        files.rl()
        + _set(
            steps=2, groups=8, group_size=8, max_tokens=files.length(4096), held_out=0, evaluation_samples=0
        )
    ),
    "rl-agent": lambda files: [
        "rl",
        files.task("Agent"),
        *_set(steps=2, groups=8, group_size=8, max_tokens=files.length(128), evaluation_samples=0),
    ],
}
DEFAULTS = ("sft-defaults", "rl-defaults")
BEYOND_THE_GPU = ("sft-12gb", "rl-12gb", "sft-235b", "sft-glm52")
"""These offload. They run on made-up weights, since few disks have room for the last two."""
SHAPES = {"sft-262k": "qwen3.5-35b", "sft-235b": "qwen3-235b", "sft-glm52": "glm52"}
"""Of the jobs that have their own."""
USUAL_SHAPE = "qwen3-30b"
CASES = [
    *(
        Case(job, shape, held)
        for shape in ("qwen3-30b", "qwen3.5-35b")
        for held in (None, 32)
        for job in DEFAULTS
    ),
    *(
        Case(job, SHAPES.get(job, USUAL_SHAPE), 12 if job.endswith("-12gb") else None)
        for job in JOBS
        if job not in DEFAULTS
    ),
]
