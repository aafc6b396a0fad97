"""Many chats as tokens, at a cost that is linear in a chat's length wherever the template allows it.

`Template.examples` defines what is trained: it writes the whole history anew for each turn. If the template
keeps its history as written, those examples all lie on one sequence, and each turn need only be written after
the one before it. That shortcut is taken only if its text and its tokens come to those of the whole chat.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from nibble.data.chats import Chat
from nibble.data.example import Example, example_of
from nibble.data.template import Template, trained_turns
from nibble.data.turns import WrittenTurn
from nibble.errors import Refusal

MESSAGES_AT_ONCE = 512
FEWEST_TURNS_TO_CHAIN = 3


class _Chain(NamedTuple):
    turns: list[WrittenTurn]
    """Each prompt but the first holds only what follows the answer before it, from its stop token on."""
    is_trained: list[bool]
    last_prompt: str


def tokenize(template: Template, chats: Iterable[Chat]) -> Iterator[list[Example]]:
    """For each chat, as few examples as hold all of `Template.examples`."""
    for batch in _batches(chats):
        try:
            found = _tokenize(template, batch)
        except Refusal:  # One by one, the first fault is met again, and with its line.
            found = [_alone(template, chat) for chat in batch]
        yield from found


def length_of(examples: Sequence[Example]) -> int:
    """The tokens of a chat's longest sequence."""
    return max((len(example.prompt) + len(example.completion) for example in examples), default=0)


def cut(examples: Sequence[Example], tokens: int) -> list[Example]:
    """What is trained within each sequence's first `tokens`. A turn that is cut gets no stop token."""
    kept: list[Example] = []
    for number, example in enumerate(examples):
        mask = list(example.mask or [True] * len(example.completion))[: max(tokens - len(example.prompt), 0)]
        while mask and not mask[-1]:
            mask.pop()
        if mask:
            shared = min(example.shared, length_of(kept[-1:]) - 1) if number == len(kept) > 0 else 0
            whole = [*example.prompt, *example.completion[: len(mask)]]
            kept.append(example_of(whole, [False] * len(example.prompt) + mask, shared))
    return kept


def _batches(chats: Iterable[Chat]) -> Iterator[list[Chat]]:
    batch, messages = [], 0
    for chat in chats:
        batch.append(chat)
        if (messages := messages + (len(chat.messages) or 8)) >= MESSAGES_AT_ONCE:
            yield batch
            batch, messages = [], 0
    if batch:
        yield batch


def _tokenize(template: Template, chats: Sequence[Chat]) -> list[list[Example]]:
    prepared = [template.prepare(chat) for chat in chats]
    chains = [_chain(own, chat) for own, chat in prepared]
    turns = [
        chain.turns if chain else [own.turn(chat, number) for number in trained_turns(chat)]
        for (own, chat), chain in zip(prepared, chains, strict=True)
    ]
    encoded = iter(template.encode_turns([turn for own in turns for turn in own]))
    found = []
    for chat, chain, own in zip(chats, chains, turns, strict=True):
        examples = list(islice(encoded, len(own)))
        joined = _joined(template, chain, examples) if chain else _merged(examples)
        found.append(joined or _alone(template, chat))
    return found


def _alone(template: Template, chat: Chat) -> list[Example]:
    examples = template.examples(chat)
    return _merged(examples) if chat.document is None else list(examples)


def _chain(template: Template, chat: Chat) -> _Chain | None:
    """Each turn is written after the chat's opening and the exchange before it, and nothing else."""
    trained = set(trained_turns(chat))
    last = max(trained, default=0)
    places = [n for n, message in enumerate(chat.messages[: last + 1]) if message["role"] == "assistant"]
    if len(trained) < FEWEST_TURNS_TO_CHAIN:
        return None
    with suppress(Refusal):
        opening, first = chat.messages[: places[0]], template.turn(chat, places[0])
        turns, written = [first], [first.prompt]
        for earlier, place in pairwise(places):
            if turns[-1].stop is None:
                return None
            # With the message after it, if there is one, since a chat's last turn may stop otherwise.
            window = replace(chat, messages=[*opening, *chat.messages[earlier : place + 2]])
            turn = template.turn(window, len(opening) + place - earlier)
            kept = first.prompt + turns[-1].answer
            if not turn.prompt.startswith(kept + template.tokenizer.convert_ids_to_tokens(turns[-1].stop)):
                return None
            written += [turns[-1].answer, added := turn.prompt[len(kept) :]]
            turns.append(turn._replace(prompt=added))
        whole = template.turn(chat, last)
        if whole == turns[-1]._replace(prompt="".join(written)):
            return _Chain(turns, [place in trained for place in places], whole.prompt)
    return None


def _joined(template: Template, chain: _Chain, examples: Sequence[Example]) -> list[Example]:
    """Nothing if a token of the whole chat spans a prompt's end, as two line breaks can."""
    tokens: list[int] = []
    mask: list[bool] = []
    for example, is_trained in zip(examples, chain.is_trained, strict=True):
        if tokens and tokens[-1] != example.prompt[0]:
            return []
        added = example.prompt[1:] if tokens else example.prompt  # The stop token is there already.
        tokens += [*added, *example.completion]
        mask += [False] * len(added) + [is_trained] * len(example.completion)
    last = examples[-1].completion
    if not last or tokens[: -len(last)] != template.encode(chain.last_prompt):
        return []
    return [example_of(tokens, mask, shared=0)]


def _merged(examples: Iterable[Example]) -> list[Example]:
    """A turn whose prompt begins with all of the one before joins it. Otherwise it branches off."""
    merged: list[Example] = []
    tokens: list[int] = []
    mask: list[bool] = []
    shared = 0
    for example in (example for example in examples if example.completion):
        if example.prompt[: len(tokens)] != tokens:
            merged.append(example_of(tokens, mask, shared))
            length = min(len(tokens) - 1, len(example.prompt))  # A last token is never read.
            same = np.equal(tokens[:length], example.prompt[:length])
            shared, mask = length if same.all() else int(same.argmin()), []
        mask += [False] * (len(example.prompt) - len(mask)) + [True] * len(example.completion)
        tokens = [*example.prompt, *example.completion]
    return [*merged, example_of(tokens, mask, shared)] if tokens else []
