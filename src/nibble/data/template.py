"""A model's tokenizer and chat template: chats to the tokens that are trained on, and tokens back to text."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from nibble.data import Chat
from nibble.data.between import Between
from nibble.data.calls import Reply
from nibble.data.dialect import Dialect
from nibble.data.omissions import Omissions
from nibble.data.replies import Replies
from nibble.data.settings import TemplateSettings
from nibble.data.turns import Messages, Turns, WrittenTurn
from nibble.data.vocabulary import Vocabulary
from nibble.errors import Refusal
from nibble.system.progress import notice
from nibble.system.text import read_text

LONGEST_TEMPLATE = 1_000_000  # Characters.


@dataclass(frozen=True)
class Example:
    prompt: Sequence[int]
    completion: Sequence[int]
    """The loss covers these alone."""
    routes: np.ndarray | None = None
    """Experts to replay, as in `Rollout`."""
    mask: Sequence[bool] | None = None
    """For a completion of many turns: which of its tokens the loss covers. The last is one of them."""
    shared: int = 0
    """For a turn that branches off the example before it: how many tokens they have in common."""

    @property
    def trained(self) -> int:
        return len(self.completion) if self.mask is None else sum(self.mask)


class Template:
    def __init__(
        self,
        folder: Path,
        options: Mapping[str, Any],
        source: str | None = None,
        allow_control_tokens: bool = False,
    ) -> None:
        """`source` is a template's text, to use in place of the model's own."""
        self._vocabulary = Vocabulary(folder)
        self.tokenizer, self._backend = self._vocabulary.tokenizer, self._vocabulary.backend
        if not (source or self.tokenizer.chat_template):
            raise Refusal(
                f"{folder} has no chat template; put one in chat_template.jinja, or set chat_template=FILE"
            )
        self.options, self.source, self.allow_control_tokens = options, source, allow_control_tokens
        self._dialect = Dialect(self._vocabulary, source, options, allow_control_tokens)
        self._turns = Turns(self._vocabulary, self._dialect)
        self._omissions = Omissions(self._dialect, self._turns)
        self._between = Between(self._vocabulary, self._dialect, self._turns, self._omissions)
        self._replies = Replies(self._vocabulary, self._dialect, self._turns)
        self.stop_tokens, self.end_of_turn = frozenset(self._turns.stops), self._turns.end_of_turn
        self.known_tokens = max(self._backend.get_vocab().values()) + 1
        """A head may have more rows, which no text can hold."""
        self._said: set[str] = set()
        for name in options.keys() - {"enable_thinking", "chat_template"}:
            if name not in self.text:
                self._warn(f"the chat template never reads template_options.{name}")

    @classmethod
    def from_settings(cls, folder: Path, settings: TemplateSettings) -> Self:
        source = read_template(settings.chat_template) if settings.chat_template else None
        return cls(folder, settings.template_options, source, settings.allow_control_tokens)

    @property
    def text(self) -> str:
        return str(self.source or self.options.get("chat_template") or self.tokenizer.chat_template)

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that make this template again, given the model's folder. An adapter stores them."""
        allowed = self.allow_control_tokens
        return {"options": dict(self.options), "source": self.source, "allow_control_tokens": allowed}

    def tokenizer_digest(self) -> str:
        """Of what the tokenizer does, however its files are laid out."""
        described = json.loads(self._backend.to_str())
        described.pop("post_processor")  # It is never applied.
        named = {key: str(token) for key, token in self.tokenizer.special_tokens_map.items()}
        parts = [described, named, sorted(self._vocabulary.stops)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str:
        """Always without the stop token."""
        ended = bool(tokens) and tokens[-1] in self.stop_tokens
        return self._backend.decode(tokens[:-1] if ended else tokens, skip_special_tokens=not special_tokens)

    def read(self, tokens: Sequence[int], tools: Sequence[Mapping[str, Any]] | None) -> Reply:
        """A turn that the model drew, as a message. `tools` are the JSON schemas that its prompt listed."""
        return self._replies.read(self.decode(tokens, special_tokens=True), tools)

    def require_calls(self) -> None:
        """Refuses a template whose tool calls `read` would not find."""
        self._replies.require_calls()

    def prompt(self, messages: Messages, tools: Any = None) -> list[int]:
        self._check(messages, None, tools)
        return self.encode(self._dialect.write(messages, tools, open_a_turn=True))

    def between(self, last_drawn: int, messages: Messages, tools: Any = None) -> list[int]:
        """What to append to the model's turn, so that it reads `messages` and answers again."""
        return self._between.tokens(last_drawn, messages, tools)

    def examples(self, chat: Chat) -> Iterator[Example]:
        """One for each assistant turn, whose prompt is what a server would build for that turn."""
        for number in trained_turns(chat):
            turn = self.turn(chat, number)
            with _naming(chat):
                [example] = self.encode_turns([turn])
            if example.completion:
                yield example

    def turn(self, chat: Chat, number: int) -> WrittenTurn:
        """The text of the assistant's message at this place in the chat, and of its prompt."""
        before, message = chat.messages[:number], chat.messages[number]
        with _naming(chat):
            self._check(before, message, chat.tools)
            turn = self._turns.write(before, message, chat.tools, is_last=number + 1 == len(chat.messages))
        if not turn.as_served and message.get("train", True):
            self._warn(
                f"{chat.origin} has a turn with no reasoning, which the chat template writes without the "
                "think block that its prompt opens; such turns are trained as it writes them",
                kind="no reasoning",
            )
        return turn

    def encode_turns(self, turns: Sequence[WrittenTurn]) -> list[Example]:
        pairs = self._vocabulary.encode_apart(
            [turn.prompt for turn in turns], [turn.answer for turn in turns]
        )
        return [
            Example(prompt, answer if turn.stop is None else [*answer, turn.stop])
            for turn, (prompt, answer) in zip(turns, pairs, strict=True)
        ]

    def show(self, chat: Chat) -> str:
        """Each example of a chat: its prompt as it is, and each trained token in brackets."""
        lines = [f"# {chat.origin}"]
        for example in self.examples(chat):
            trained = "".join(f"⟦{self._backend.decode([token], False)}⟧" for token in example.completion)
            lines.append(self._backend.decode(example.prompt, False) + trained)
        return "\n".join(lines)

    def _check(self, before: Messages, message: Mapping[str, Any] | None, tools: Any) -> None:
        self._omissions.refuse(before, message, tools)
        if tools and not self._dialect.lists_tools:
            self._warn(
                "the chat template writes tool calls but no list of tools; put that in the system text"
            )

    def _warn(self, text: str, kind: str | None = None) -> None:
        if (kind or text) not in self._said:
            self._said.add(kind or text)
            notice(f"Warning: {text}.")


def trained_turns(chat: Chat) -> list[int]:
    return [
        n for n, each in enumerate(chat.messages) if each["role"] == "assistant" and each.get("train", True)
    ]


@contextmanager
def _naming(chat: Chat) -> Iterator[None]:
    try:
        yield
    except (Refusal, TypeError, UnicodeError) as error:
        raise Refusal(f"{chat.origin}: {error}") from None


def read_template(file: str | Path) -> str:
    path = Path(file).expanduser()
    if len(str(file)) > 1000 or not path.is_file():
        raise Refusal(f"chat_template names a Jinja file, and there is no file {str(file)!r:.200}")
    if not (source := read_text(path, LONGEST_TEMPLATE)).strip():
        raise Refusal(f"the chat template {path} is empty")
    return source
