"""SFT's chats as tokens: those to train on, and those held out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nibble.data import Chat
from nibble.data.template import Example, Template
from nibble.data.tokenizing import tokenize
from nibble.errors import Refusal
from nibble.train.order import hold_out
from nibble.train.settings import SftSettings


class _Tokenized(NamedTuple):
    examples: list[Example]
    held_out: bool


class SftData:
    """Whole chats are held out, so that no turn of one is trained on."""

    def __init__(
        self, chats: Sequence[Chat], template: Template, settings: SftSettings, positions: float = math.inf
    ) -> None:
        usable = []
        for chat, turns in zip(chats, tokenize(template, chats), strict=True):
            length = max((len(turn.prompt) + len(turn.completion) for turn in turns), default=0)
            if length > positions:
                raise Refusal(f"{chat.origin} has {length} tokens, and the model has {positions} positions")
            if settings.max_length and length > settings.max_length:
                raise Refusal(
                    f"{chat.origin} has {length} tokens, over max_length={settings.max_length}; "
                    "raise that, or shorten the chat"
                )
            if turns:
                usable.append(_Tokenized(turns, chat.held_out))
        trained, held_out = hold_out(usable, settings.held_out)
        if not trained:
            raise Refusal("the data has no assistant token to train on")
        self.chats = [chat.examples for chat in trained]
        self.held_out = [example for chat in held_out for example in chat.examples]
