"""Text and JSON from users' files, however an editor or a spreadsheet saved them.

The standard library decodes and parses, and the rest is our limits and messages. Other libraries would change
what is read. charset-normalizer guesses, and takes a short table in cp1252 for Chinese. ijson keeps the last
of two equal keys, and refuses NaN and long integers. jiter cannot stop where a value ends, which rows that
follow one another need, and so does a tool call inside an answer.
"""

import ast
import codecs
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nibble.errors import Refusal

LONGEST_LITERAL = 1_000_000  # Python's parser needs some hundred bytes for each character.
MOST_NESTING = 64
TOO_DEEP = f"values are nested deeper than the limit of {MOST_NESTING} levels"

# A decoder works on blocks, so its own error cannot name a line. This leaves a mark in the line instead.
_UNDECODABLE = "\udc80"
codecs.register_error("nibble.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_lines(file: Path, longest: int) -> Iterator[str]:
    """Lines of UTF-8, UTF-16 or UTF-32, with `\\n` for any line ending and no byte-order mark."""
    for number, line in read_pieces(file, longest + 1):
        if len(line) > longest and not line.endswith("\n"):
            raise Refusal(f"{file}, line {number}: longer than the limit of {longest:,} characters")
        yield line


def read_pieces(file: Path, longest: int) -> Iterator[tuple[int, str]]:
    """As `read_lines`, with their numbers. A longer line comes in several pieces."""
    try:
        with file.open("rb") as raw:
            # The rule for JSON suits any text that opens with a mark or with two ASCII characters.
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, errors="nibble.mark") as text:
                number, is_start = 1, True
                while piece := text.readline(longest):
                    if _UNDECODABLE in piece or "\0" in piece:
                        raise Refusal(f"{file}, line {number}: this is not Unicode text; save it as UTF-8")
                    # Files that were joined have a mark each.
                    yield number, piece.removeprefix("\ufeff") if is_start else piece
                    is_start = piece[-1] == "\n"
                    number += is_start
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None


def read_text(file: Path, longest: int) -> str:
    lines, length = [], 0
    for line in read_lines(file, longest):
        lines.append(line)
        length += len(line)
        if length > longest:
            raise Refusal(f"{file} is longer than the limit of {longest:,} characters")
    return "".join(lines)


def parse_json(text: str, origin: str) -> Any:
    value, end = scan_json(text, len(text) - len(text.lstrip()), origin)
    if rest := text[end:].strip():
        raise Refusal(f"{origin}: not valid JSON: {rest[:20]!r} follows a complete value")
    return value


def parse_loosely(text: str, origin: str) -> Any:
    """JSON, or the Python notation in which pandas and Jinja write values, and some models learned to."""
    try:
        return parse_json(text, origin)
    except Refusal as refusal:
        if len(text) > LONGEST_LITERAL or " is given twice" in str(refusal):
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse_json(json.dumps(ast.literal_eval(text.strip())), origin)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise refusal from None


def scan_json(text: str, start: int, origin: str, corner: tuple[int, int] = (1, 0)) -> tuple[Any, int]:
    """The value at `start`, and where it ends. `corner` is the text's line, and the characters before it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MOST_NESTING and _too_deep(value):
            raise RecursionError
        if (escape := text.find("\\", start, end)) >= 0 and _ESCAPED_SURROGATE.search(text, escape, end):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        line = f"line {corner[0] + error.lineno - 1}, " if "\n" in text else ""
        column = error.colno + corner[1] * (error.lineno == 1)
        cause = error.msg.removesuffix(" at")
        raise Refusal(f"{origin}: not valid JSON: {cause} at {line}column {column}") from None
    except RecursionError:
        raise Refusal(f"{origin}: {TOO_DEEP}") from None
    except UnicodeEncodeError as error:
        raise Refusal(f"{origin}: {error.object[error.start]!a} is only half of a character") from None
    except ValueError as error:
        raise Refusal(f"{origin}: {error}") from None
    return value, end


def look_up(values: dict[str, Any], name: str, origin: str) -> Any:
    """The value under `name` in any letter case, or None."""
    keys = [key for key, value in values.items() if fold(key) == name and value is not None]
    if len(keys) > 1:
        raise Refusal(f"{origin}: both {keys[0]!r:.40} and {keys[1]!r:.40} are given; keep one")
    return values[keys[0]] if keys else None


def fold(name: str) -> str:
    return name.strip().lower()


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING):
        inside = (item for held in level for item in (held.values() if isinstance(held, dict) else held))
        level = [item for item in inside if isinstance(item, dict | list)]
    return bool(level)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.40} is given twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
