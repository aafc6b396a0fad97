"""Calibration text: a user's file, or what the model writes itself. Some of it is held out."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from nibble.data import layouts, read_chats, read_prompts
from nibble.data.formats import read_rows
from nibble.data.row import LONGEST_ROW
from nibble.data.template import Template
from nibble.data.vocabulary import Vocabulary
from nibble.errors import Refusal
from nibble.model.architecture import Architecture
from nibble.quantization.settings import FEWEST_TOKENS
from nibble.system.text import fold, read_lines, read_text

ONE_HELD_OUT_IN = 9
WINDOW = 512  # Tokens. Longer text is cut into windows.
PIECE = 1600  # Characters of plain text, which come to about a window.
SAMPLE = 128  # Tokens that the model writes at a time.
PHRASE, FEWEST_PHRASES = 8, 128  # A file needs so many different runs of so many tokens.
PROMPTS_AT_A_TIME = 64
LONGEST_TEXT = 1_000_000_000  # Characters.
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
HEADERS = [{"prompt"}, *layouts.HEADERS]
A_FIXED_DAY = datetime(2025, 1, 1)

Tokens = list[int]
Write = Callable[[Sequence[Tokens], int, frozenset[int]], list[Tokens]]
"""Continues each prompt by up to so many tokens, or to a stop token, and gives it back with them."""


class Texts(NamedTuple):
    calibration: list[Tokens]
    held_out: list[Tokens]


def own_text(
    template: Template | None, architecture: Architecture, tokens: int, seed: int, write: Write
) -> Texts:
    """Half the samples go on from a random token, and half are chats in which the model plays both parts."""
    chance, length = random.Random(seed), min(SAMPLE, architecture.max_positions // 2)
    count = max(-(-with_held_out(tokens) // length), 4)
    words, start, opening = list(range(architecture.vocabulary)), [], []
    if template and max(template.tokenizer.get_vocab().values()) < architecture.vocabulary:
        special = set(template.tokenizer.added_tokens_decoder)
        words = [word for word in words[: len(template.tokenizer)] if word not in special]
        start = _start_of_text(template.tokenizer)
        with suppress(Refusal):
            one, other = (template.prompt([{"role": "user", "content": text}]) for text in "ab")
            opening = [
                a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
            ]
    prompts = [
        opening[-length:] if opening and n % 2 else [*start, chance.choice(words)] for n in range(count)
    ]
    return hold_out(write(prompts, length - 1, frozenset()), "the model's own text")


def file_text(
    file: Path,
    folder: Path,
    template: Callable[[], Template],
    tokens: int,
    window: int,
    seed: int,
    write: Write,
) -> Texts:
    """A seeded choice from the file. No window comes twice, so what is held out is unseen."""
    chance, wanted = random.Random(seed), with_held_out(tokens)
    windows: dict[tuple[int, ...], None] = {}
    count = 0
    for sequence in _sequences(file, folder, template, chance, write):
        for start in range(0, len(sequence), window):
            if count < wanted and (cut := tuple(sequence[start : start + window])) not in windows:
                windows[cut], count = None, count + len(cut)
        if count >= wanted:
            break
    if count < FEWEST_TOKENS:
        held = f"only {count:,} tokens, repeats aside" if count else "no text"
        raise Refusal(
            f"{file} has {held}, and calibration needs at least {FEWEST_TOKENS:,} tokens; "
            "add text, or give no file and the model writes its own"
        )
    # Windows that start at different places in a repeated line differ, but none of them is unseen.
    if len({phrase for cut in windows for phrase in _phrases(cut)}) < FEWEST_PHRASES:
        raise Refusal(f"{file} is a few words over and over, and calibration needs varied text")
    return hold_out(list(map(list, windows)), str(file))


def open_template(folder: Path, source: str | None) -> Template:
    """Some templates write the date, which must not change the output."""
    template = Template(folder, {}, source)
    if "strftime_now" not in template.text:
        return template
    # transformers lets no function through to a template, so the template gets a macro of that name.
    fixed = "".join(f"|replace('%{code}', '{A_FIXED_DAY:%{code}}')" for code in "aAbBdHIjmMpSyY")
    macro = "{% macro strftime_now(format) %}{{ format" + fixed + " }}{% endmacro %}"
    return Template(folder, {}, macro + template.text)


def _sequences(
    file: Path, folder: Path, open_it: Callable[[], Template], chance: random.Random, write: Write
) -> Iterator[Tokens]:
    def shuffled[Item](items: list[Item]) -> list[Item]:
        return chance.sample(items, len(items))

    columns = _columns(file)
    layout = None if columns & {"prompt", "text"} else layouts.find_layout(frozenset(columns), frozenset())
    if (layout and layout.read) or columns & {"messages", "conversations", "completion", "instruction"}:
        chats, template = shuffled(read_chats(file)), open_it()
        for chat in chats:  # The last turn's prompt holds the turns before it.
            yield from ([*last.prompt, *last.completion] for last in list(template.examples(chat))[-1:])
    elif "prompt" in columns:
        prompts, template = shuffled(read_prompts(file)), open_it()
        for start in range(0, len(prompts), PROMPTS_AT_A_TIME):
            asked = [template.prompt(p.messages, p.tools) for p in prompts[start : start + PROMPTS_AT_A_TIME]]
            yield from write(asked, SAMPLE, template.stop_tokens)
    else:
        documents = list(_text_column(file)) if columns else [read_text(file, LONGEST_TEXT)]
        pieces = [text[at : at + PIECE] for text in documents for at in range(0, len(text), PIECE)]
        vocabulary = Vocabulary(folder)
        start_of_text = _start_of_text(vocabulary.tokenizer)
        yield from (start_of_text + vocabulary.encode(piece) for piece in shuffled(pieces) if piece.strip())


def _phrases(window: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """A long window's ends are left out, since a word that is cut there gives other tokens."""
    inner = window[(end := len(window) // 64) : len(window) - end]
    return (inner[at : at + PHRASE] for at in range(max(1, len(inner) - PHRASE + 1)))


def _columns(file: Path) -> set[str]:
    """Those of the first row. Plain text has none."""
    if not file.stat().st_size:
        return set()
    if file.suffix.lower() not in ROW_SUFFIXES:
        with file.open("rb") as raw:
            is_parquet = raw.read(4) == b"PAR1"
        first = "" if is_parquet else next(filter(None, map(str.strip, read_lines(file, LONGEST_TEXT))), "")
        if not (is_parquet or (first.startswith(('{"', '[{"')) and len(first) <= LONGEST_ROW)):
            return set()
    for row in read_rows(file, HEADERS):
        if columns := {fold(name) for name, value in row.values.items() if value is not None}:
            return columns
    raise Refusal(f"{file} has no rows to calibrate on")


def _text_column(file: Path) -> Iterator[str]:
    for row in read_rows(file, HEADERS):
        if not isinstance(text := row.get("text"), str):
            raise row.refuse(
                f"calibration needs chats, prompts or a column of text; this has {row.list_columns()}"
            )
        yield text


def _start_of_text(tokenizer: Any) -> Tokens:
    bos = tokenizer.bos_token_id
    return [bos] if tokenizer("a").input_ids[:1] == [bos] else []


def with_held_out(tokens: int) -> int:
    return tokens * ONE_HELD_OUT_IN // (ONE_HELD_OUT_IN - 1)


def hold_out(sequences: list[Tokens], origin: str) -> Texts:
    distinct = list(map(list, dict.fromkeys(map(tuple, sequences))))
    if len(distinct) < 2:
        raise Refusal(f"{origin} is one passage over and over, which leaves nothing to hold out")
    return Texts([s for n, s in enumerate(distinct) if n % ONE_HELD_OUT_IN], distinct[::ONE_HELD_OUT_IN])
