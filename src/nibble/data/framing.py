"""Which of a tokenizer's control tokens frame messages, and so are no part of what a model says."""

from contextlib import suppress

from nibble.data.dialect import ANSWER, CALL, CLOSE, OPEN, QUESTION, RESULT, TOOLS, Dialect
from nibble.data.vocabulary import Vocabulary
from nibble.errors import Refusal

_NAMED = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


def framing_tokens(vocabulary: Vocabulary, dialect: Dialect, source: str) -> frozenset[int]:
    """A template may put a token together from a role's name, so what it writes counts beside its source."""
    texts = [source, *(str(getattr(vocabulary.tokenizer, name, None) or "") for name in _NAMED)]
    system = {"role": "system", "content": "THE-RULE"}
    for chat, tools in (
        ([system, QUESTION], None),
        ([QUESTION, ANSWER, QUESTION], None),
        ([QUESTION, CALL, RESULT], TOOLS),
    ):
        with suppress(Refusal):
            texts.append(dialect.write(chat, tools, open_a_turn=True))
    found = set(vocabulary.control.findall("\n".join(texts))) - {OPEN, CLOSE}
    return frozenset(vocabulary.controls[text] for text in found)
