"""samples.jsonl: a few episodes of a few steps, within a size that no run outgrows."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nibble.system import files
from nibble.system.progress import notice
from nibble.train.run import ownership

FORMAT_VERSION = 1
STEPS_AT_EACH_END, MOST_STEPS_BETWEEN = 4, 24
MOST_MESSAGES, MOST_CHARACTERS = 48, 12_000  # Of one episode.

Episode = dict[str, Any]


class Samples:
    """The episodes are among the run's counters, so they are saved and restored with it."""

    def __init__(self, out: Path, counters: dict[str, Any]) -> None:
        self._file, self._counters, self._warned = out / ownership.SAMPLES, counters, False

    def add(self, step: int, episodes: Sequence[Mapping[str, Any]]) -> None:
        added = [{"format_version": FORMAT_VERSION, "step": step, **_bounded(one)} for one in episodes]
        earlier = self._counters.get("samples", [])
        self._counters["samples"] = [one for one in earlier if is_kept(one["step"], step)] + added

    def write(self) -> None:
        """A reward may keep a file of this name. That is no reason to stop a run."""
        if not (episodes := self._counters.get("samples")):
            return
        if not self._file.exists(follow_symlinks=False) or ownership.holds_samples(self._file):
            lines = (json.dumps(one, ensure_ascii=False, separators=(",", ":")) + "\n" for one in episodes)
            files.write_text(self._file, "".join(lines))
        elif not self._warned:
            self._warned = True
            notice(f"Warning: {self._file} is someone else's, so the run's episodes are not written there.")


def is_kept(step: int, latest: int) -> bool:
    """The first steps, the latest, and evenly spaced ones between. The spacing doubles as a run grows."""
    spacing = 2 ** ((latest - 1) // MOST_STEPS_BETWEEN).bit_length()
    return step <= STEPS_AT_EACH_END or step > latest - STEPS_AT_EACH_END or step % spacing == 0


def _bounded(episode: Mapping[str, Any]) -> Episode:
    """A long episode or text loses its middle. Short texts stay whole, and long ones share what is left."""
    messages, half = list(episode["messages"]), MOST_MESSAGES // 2
    if (extra := len(messages) - MOST_MESSAGES) > 0:
        messages[half:-half] = [{"role": "gap", "content": f"[{extra:,} messages left out]"}]
    room, lengths = MOST_CHARACTERS, sorted((len(message["content"]) for message in messages), reverse=True)
    while lengths and lengths[-1] * len(lengths) <= room:
        room -= lengths.pop()
    longest = room // len(lengths) if lengths else MOST_CHARACTERS
    messages = [
        message | {"role": _text(message["role"], 40), "content": _text(message["content"], longest)}
        for message in messages
    ]
    return {**episode, "prompt": _text(episode["prompt"], 200), "messages": messages}


def _text(text: str, longest: int) -> str:
    if (extra := len(text) - longest) > 0:
        text = f"{text[: longest // 2]}\n[{extra:,} characters left out]\n{text[longest // 2 + extra :]}"
    return text.encode(errors="replace").decode()  # UTF-8 has no half characters.
