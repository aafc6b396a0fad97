"""SFT's chats as tokens: those to train on, and those held out."""

import sys
from collections.abc import Sequence

from nibble.data import Chat
from nibble.data.digests import RowsDigest, as_json, key_of
from nibble.data.lengths import Limit, LongRow
from nibble.data.settings import RowSettings
from nibble.data.template import Template
from nibble.data.tokenizing import cut, length_of, tokenize
from nibble.errors import Refusal
from nibble.train.order import hold_out


class SftData:
    """Whole chats are held out, so that no turn of one is trained on. The limit does not move the split."""

    def __init__(
        self,
        chats: Sequence[Chat],
        template: Template,
        settings: RowSettings,
        positions: int = sys.maxsize,
        memory_limit: int | None = None,
    ) -> None:
        limit, digest = Limit(settings, positions, memory_limit), RowsDigest()
        usable, keys, given, long = [], [], [], []
        for chat, examples in zip(chats, tokenize(template, chats), strict=True):
            digest.add(as_json((chat.messages, chat.tools, *["held out"] * chat.held_out)))
            if not examples:
                continue
            if (length := length_of(examples)) > limit.tokens:
                long.append(LongRow(chat.origin, length))
                examples = cut(examples, limit.tokens) if limit.cuts else []
            usable.append(examples)
            keys.append(chat_key(chat))
            given.append(chat.held_out)
        limit.settle(long, len(chats))
        trained, held_out = hold_out(keys, given, settings)
        self.chats = [usable[place] for place in trained if usable[place]]
        if not self.chats:
            raise Refusal(
                f"the data has no assistant token to train on{f' within {limit.name}' * bool(long)}"
            )
        self.held_out = [example for place in held_out for example in usable[place]]
        self.longest = max(map(length_of, usable))
        """The most tokens of a sequence that is kept."""
        self.digest = str(digest)


def chat_key(chat: Chat) -> int:
    return key_of(as_json((chat.messages, chat.tools)))
