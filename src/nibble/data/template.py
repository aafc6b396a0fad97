"""A model's tokenizer and chat template: chats to the tokens that are trained on, and tokens back to text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoTokenizer

from nibble.data import Chat
from nibble.errors import Refusal

SPELLED_BY_THE_TEMPLATE = ("tool_calls", "reasoning_content", "thinking")


@dataclass(frozen=True)
class Example:
    prompt: Sequence[int]
    completion: Sequence[int]
    """The loss covers these alone."""
    routes: np.ndarray | None = None
    """Experts to replay, as in `Rollout`."""


class Template:
    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            has_files = any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
            cause = " ".join(str(error).split())[:400] if has_files else "tokenizer.json is missing"
            raise Refusal(f"{folder} has no usable tokenizer: {cause}") from None
        if not self.tokenizer.chat_template:
            raise Refusal(f"{folder} has no chat template; put one in chat_template.jinja")
        self.options = options
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        stops = _stop_tokens(folder, self.tokenizer.eos_token_id)
        self.stop_tokens = frozenset(stops)
        self.end_of_turn = self._end_of_turn(stops)

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int], special_tokens: bool = False) -> str:
        """Always without the stop token."""
        ended = bool(tokens) and tokens[-1] in self.stop_tokens
        return self._backend.decode(tokens[:-1] if ended else tokens, skip_special_tokens=not special_tokens)

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        return self.encode(self._render(messages))

    def examples(self, chat: Chat) -> Iterator[Example]:
        """One for each assistant turn, whose prompt is exactly what a server would build for that turn."""
        for turn, message in enumerate(chat.messages):
            if message["role"] == "assistant" and message.get("train", True):
                try:
                    example = self._example(chat.messages[:turn], message, chat.tools)
                except (Refusal, TypeError, UnicodeError) as error:
                    raise Refusal(f"{chat.origin}: {error}") from None
                if example.completion:
                    yield example

    def show(self, chat: Chat) -> str:
        """Each example of a chat: its prompt as it is, and each trained token in brackets."""
        lines = [f"# {chat.origin}"]
        for example in self.examples(chat):
            trained = "".join(f"⟦{self._backend.decode([token], False)}⟧" for token in example.completion)
            lines.append(self._backend.decode(example.prompt, False) + trained)
        return "\n".join(lines)

    def _example(
        self, before: Sequence[Mapping[str, Any]], message: Mapping[str, Any], tools: Any
    ) -> Example:
        prompt = self._render(before, tools)
        if any(message.get(key) for key in SPELLED_BY_THE_TEMPLATE):
            whole = self._render([*before, message], tools, open_a_turn=False)
            if not whole.startswith(prompt):
                raise Refusal(
                    "the chat template writes this turn after another prompt than it is asked with; "
                    "for reasoning, try template_options.enable_thinking=true"
                )
            answer = list(takewhile(lambda t: t not in self.stop_tokens, self.encode(whole[len(prompt) :])))
        else:
            answer = self.encode(message["content"])
        return Example(self.encode(prompt), answer if message.get("partial") else [*answer, self.end_of_turn])

    def _render(
        self, messages: Sequence[Mapping[str, Any]], tools: Any = None, open_a_turn: bool = True
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                tokenize=False,
                tools=tools,
                add_generation_prompt=open_a_turn,
                **self.options,
            )
        except TemplateError as error:
            raise Refusal(f"the model's chat template refuses it: {error}") from None

    def _end_of_turn(self, stops: Sequence[int]) -> int:
        """The stop token that follows an answer. GLM's template closes no turn: there it opens the user's."""
        turns = (("user", "?"), ("assistant", "THE-ANSWER"), ("user", "?"))
        text = self._render([{"role": role, "content": content} for role, content in turns])
        return next((t for t in self.encode(text.partition("THE-ANSWER")[2]) if t in stops), stops[0])


def _stop_tokens(folder: Path, tokenizer_stop: int | None) -> list[int]:
    stops = [] if tokenizer_stop is None else [tokenizer_stop]
    for file in (folder / "generation_config.json", folder / "config.json"):
        if file.is_file() and (listed := json.loads(file.read_bytes()).get("eos_token_id")) is not None:
            stops += listed if isinstance(listed, list) else [listed]
    if not stops:
        raise Refusal(f"{folder} names no stop token; set eos_token_id in its generation_config.json")
    return stops
