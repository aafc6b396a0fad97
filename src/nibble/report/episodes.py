"""What a run's model wrote, from its samples.jsonl, and which of it to show side by side."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from pydantic import Field, ValidationError

from nibble.report.logs import RunLog
from nibble.report.records import Record


class Message(Record):
    role: str
    content: str
    reward: float | None = None


class ShownEpisode(Record):
    step: int
    prompt: str
    reward: float
    rewards: dict[str, float] = Field(default_factory=dict)
    solved: bool = False
    cut: bool = False
    cut_by: str | None = None
    messages: list[Message]


@dataclass(frozen=True)
class Shown:
    """The episodes that were kept of one step. They are of one group."""

    step: int
    prompt: str
    episodes: list[ShownEpisode]


def read_episodes(folder: Path, run: RunLog) -> tuple[list[Shown], str | None]:
    """With a warning, if a line is left out. A run without the file has its log's best samples."""
    path, episodes, fault = folder / "samples.jsonl", [], None
    for number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else (), 1):
        try:
            episodes.append(ShownEpisode.model_validate_json(line))
        except ValidationError:
            fault = fault or f"{path}: line {number} is not an episode"
    by_step = groupby(episodes or _best_samples(run), lambda episode: (episode.step, episode.prompt))
    return [Shown(step, prompt, list(kept)) for (step, prompt), kept in by_step], fault


def early_and_late(steps: list[Shown]) -> list[Shown]:
    """One of the first quarter and one of the last that share a prompt, or else the first and the last."""
    quarter = -(-len(steps) // 4)
    pairs = [(early, late) for early in steps[:quarter] for late in steps[-quarter:] if early is not late]
    if not pairs:
        return steps
    return list(max(pairs, key=lambda pair: (pair[0].prompt == pair[1].prompt, pair[1].step - pair[0].step)))


def _best_samples(run: RunLog) -> list[ShownEpisode]:
    found = []
    for line in run.lines:
        text, rewards = line.get("best_sample"), line.get("rewards")
        if isinstance(text, str) and isinstance(rewards, list) and rewards and None not in rewards:
            answer = Message(role="assistant", content=text.encode(errors="replace").decode())
            found.append(ShownEpisode(step=line["step"], prompt="", reward=max(rewards), messages=[answer]))
    return found
