"""A model's tokenizer and chat template: chats to the tokens that are trained on, and tokens back to text."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from nibble.data import Chat
from nibble.data.between import Between
from nibble.data.calls import Reply
from nibble.data.dialect import CLOSE, OPEN, SWITCHES, Dialect
from nibble.data.documents import as_tokens
from nibble.data.example import Example, example_of
from nibble.data.flags import SKIPS, TRAINS
from nibble.data.framing import framing_tokens
from nibble.data.harmony import CALL_SIGN, Harmony, Tagged
from nibble.data.messages import REASONING_KEYS
from nibble.data.omissions import Omissions
from nibble.data.replies import CHANNEL, Replies
from nibble.data.settings import TemplateSettings
from nibble.data.tidying import tidy
from nibble.data.turns import Messages, Turns, WrittenTurn
from nibble.data.vocabulary import Vocabulary, any_of
from nibble.errors import Refusal
from nibble.system.progress import common_notice
from nibble.system.text import fold, read_text

__all__ = ["Example", "NoTemplate", "Template", "read_template", "trained_turns"]

LONGEST_TEMPLATE = 1_000_000  # Characters.
MOST_VARIANTS = 64
MOST_SPARE_STOPS = 32

_READ_KEYS = {"role", "content", "tool_calls", "tool_call_id", "name", "id", "type", "partial"}
_READ_KEYS |= {*REASONING_KEYS, *TRAINS, *SKIPS}


class NoTemplate(Refusal):
    pass


class Template:
    def __init__(
        self,
        folder: Path,
        options: Mapping[str, Any],
        source: str | None = None,
        allow_control_tokens: bool = False,
        end_of_turn: int | None = None,
    ) -> None:
        """`source` is a template's text, to use in place of the model's own. So is `end_of_turn` a stop."""
        self._vocabulary = Vocabulary(folder)
        self.tokenizer, self._backend = self._vocabulary.tokenizer, self._vocabulary.backend
        if not (source or self.tokenizer.chat_template):
            raise NoTemplate(
                f"{folder} has no chat template; put one in chat_template.jinja, or set chat_template=FILE"
            )
        self.source, self.allow_control_tokens, self._ending = source, allow_control_tokens, end_of_turn
        self.known_tokens = self._vocabulary.size
        self._said: set[str] = set()
        self._take(options)

    def _take(self, options: Mapping[str, Any]) -> None:
        vocabulary, self._given = self._vocabulary, dict(options)
        self._dialect = Dialect(vocabulary, self.source, options, self.allow_control_tokens)
        self.options = self._dialect.options
        self._harmony = harmony = Harmony.of(vocabulary, self._dialect)
        self._turns = Turns(vocabulary, self._dialect, self._ending, harmony.stops if harmony else ())
        self._omissions = Omissions(self._dialect, self._turns)
        self._between = Between(vocabulary, self._dialect, self._turns, self._omissions)
        self.stop_tokens, self.end_of_turn = frozenset(self._turns.stops), self._turns.end_of_turn
        self.trained_stops = self._turns.trained_stops
        self._framing = framing_tokens(vocabulary, self._dialect, self.text) | self.stop_tokens
        self._hidden = self._framing & set(vocabulary.specials.values())
        shown = vocabulary.specials.keys() - {
            text for text, n in vocabulary.specials.items() if n in self._hidden
        }
        self._replies = Replies(any_of(vocabulary.controls.keys() - shown), self._dialect, self._turns)
        tags = [vocabulary.controls.get(tag.removesuffix("thought")) for tag in CHANNEL]
        self._channel = set() if None in tags else set(tags)
        self._variants: dict[str, Self] = {}
        read = {"chat_template", *(SWITCHES if self._dialect.switch else SWITCHES[:1])}
        for name, value in options.items():
            if name not in read and name not in self.text and value not in ("", []):
                self._warn(f"the chat template never reads template_options.{name}")

    def with_options(self, options: Mapping[str, Any] | None) -> Self:
        """The template for a row with these `chat_template_kwargs`."""
        if not options:
            return self
        if (key := json.dumps(options, sort_keys=True)) not in self._variants:
            if len(self._variants) == MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            replaced = () if options.keys().isdisjoint(SWITCHES) else SWITCHES
            variant = copy(self)
            variant._take(
                {name: value for name, value in self._given.items() if name not in replaced} | dict(options)
            )
            self._variants[key] = variant
        return self._variants[key]

    def ending_turns_with(self, token: int) -> Self:
        other = copy(self)
        other._ending = token
        other._take(self._given)
        return other

    def spare_stops(self) -> list[int]:
        """The tokens that could end a turn in place of the template's own, the most fitting first."""
        named = (self.tokenizer.pad_token_id, self.tokenizer.bos_token_id)
        unused = [token for token in self._vocabulary.specials.values() if token not in self._framing]
        tokens = [self.end_of_turn, *self._vocabulary.stops, *named, *unused[:MOST_SPARE_STOPS]]
        return list(dict.fromkeys(token for token in tokens if token is not None))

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
        own = {
            "options": dict(self._given),
            "source": self.source,
            "allow_control_tokens": self.allow_control_tokens,
        }
        return own if self._ending is None else own | {"end_of_turn": self._ending}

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
        """Always without the stop token. A special token that frames no message, as a user's own, stays."""
        body = self._without_stop(tokens)
        if not special_tokens:
            hidden = self._hidden - self._channel
            body = [n for n in self.retagging()(body, True) if n not in hidden]
        text = self._backend.decode(body, False)
        if self._channel and not special_tokens:  # As rewards know reasoning from other models.
            return re.sub(r"<\|channel>(thought)?", OPEN, text).replace(CHANNEL[1], CLOSE)
        return text

    def retagging(self) -> Callable[[Sequence[int], bool], Sequence[int]]:
        """Takes one turn's tokens piece by piece, with whether that is the last. Channels become tags."""
        return Tagged(self._harmony) if self._harmony else lambda tokens, _: tokens

    def _without_stop(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[:-1] if tokens and tokens[-1] in self.stop_tokens else tokens

    def read(self, tokens: Sequence[int], tools: Sequence[Mapping[str, Any]] | None) -> Reply:
        """A turn that the model sampled, as a message. `tools` are the JSON schemas in its prompt."""
        if self._harmony:
            return self._harmony.read(self._without_stop(tokens), tools)
        return self._replies.read(self.decode(tokens, special_tokens=True), tools)

    @property
    def reasoning_tags(self) -> tuple[str, str] | None:
        return (OPEN, CLOSE) if self._harmony else self._replies.marks[0]

    @property
    def call_sign(self) -> str | None:
        """The tag that tool calls begin with. It is empty if they have none, and None if none can be read."""
        return CALL_SIGN if self._harmony else self._replies.marks[1]

    def require_calls(self) -> None:
        """Refuses a template whose tool calls `read` would not find."""
        if not self._harmony:
            self._replies.require_calls()

    def prompt(self, messages: Messages, tools: Any = None) -> list[int]:
        messages, tools = tidy(self._dialect, messages, tools, is_prompt=True)
        self._check(messages, None, tools)
        return self.encode(self._dialect.write(messages, tools, open_a_turn=True))

    def between(self, last_sampled: int, messages: Messages, tools: Any = None) -> list[int]:
        """What to append to the model's turn, so that it reads `messages` and answers again."""
        tokens = self._between.tokens(last_sampled, messages, tools)
        # Harmony closes an earlier answer with another token than its stop, which has closed this one.
        is_closed = self._harmony and last_sampled in self.stop_tokens and tokens[0] == self._harmony.end
        return tokens[1:] if is_closed else tokens

    def examples(self, chat: Chat) -> Iterator[Example]:
        """One for each assistant turn, whose prompt is what a server would build for that turn."""
        if chat.document is not None:
            yield from self._of_document(chat)
            return
        own, chat = self.prepare(chat)
        for number in trained_turns(chat):
            turn = own.turn(chat, number)
            with _naming(chat):
                [example] = own.encode_turns([turn])
            if example.completion:
                yield example

    def prepare(self, chat: Chat) -> tuple[Self, Chat]:
        """The template with the row's options, and the chat in its terms, for `turn`."""
        with _naming(chat):
            own = self.with_options(chat.options)
            messages, tools = tidy(own._dialect, chat.messages, chat.tools, is_prompt=False)
        for message in messages:
            self._look_over(message, chat.origin)
        return own, replace(chat, messages=messages, tools=tools, options=None)

    def _look_over(self, message: dict[str, Any], origin: str) -> None:
        """Names what is not written as its author may expect. A stop that an answer spells is not doubled."""
        for key in message.keys() - _READ_KEYS if len(message) > 2 else ():
            if message[key] and fold(key) not in _READ_KEYS and key not in self.text:
                self._warn(
                    f"{origin} has a message with {key!r:.40}, which the chat template never reads", key
                )
        if not isinstance(text := message["content"], str) or not (
            found := self._vocabulary.control.search(text)
        ):
            return
        if not self.allow_control_tokens:
            if found[0] not in (OPEN, CLOSE):
                self._warn(
                    f"{origin} spells {found[0]}, which is read as text and not as that token. If the "
                    "token is meant, set allow_control_tokens=true. Each answer gets its stop token anyway",
                    kind="a control token",
                )
        elif message["role"] == "assistant" and not message.get("partial"):
            for stop in map(self._backend.id_to_token, self.stop_tokens):
                if stop and text.rstrip().endswith(stop):
                    message["content"] = text.rstrip().removesuffix(stop)

    def _of_document(self, chat: Chat) -> Iterator[Example]:
        assert chat.document is not None
        stop = self._vocabulary.stops[0] if self._ending is None else self._ending
        with _naming(chat):
            ids, trained = as_tokens(
                chat.document, self._vocabulary, self.stop_tokens, stop, self.allow_control_tokens
            )
        if any(trained):
            end = len(trained) - trained[::-1].index(1)
            yield example_of(ids[:end], list(map(bool, trained[:end])))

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
        self._vocabulary.require_embedded([turn.stop for turn in turns if turn.stop is not None])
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
            texts = (self._backend.decode([token], False) for token in example.completion)
            mask = example.mask or [True] * len(example.completion)
            trained = "".join(f"⟦{text}⟧" if on else text for text, on in zip(texts, mask, strict=True))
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
            common_notice(f"Warning: {text}.")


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
