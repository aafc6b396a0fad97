"""Plain text and rows of tokens, which are trained on with no template."""

from collections.abc import Collection

from nibble.data.token_rows import Tokens
from nibble.data.vocabulary import AS_TEXT, Vocabulary, marked
from nibble.errors import Refusal


def as_tokens(
    document: str | Tokens, vocabulary: Vocabulary, stops: Collection[int], stop: int, allow_controls: bool
) -> Tokens:
    """Text gets a token before it, so that all of it is trained, and `stop` after it. Neither comes twice."""
    if not isinstance(document, str):
        if (last := max(document.ids, default=0)) >= vocabulary.size:
            raise Refusal(
                f"input_ids has {last:,}, and the model's tokenizer has {vocabulary.size:,} tokens; "
                "were they made with another?"
            )
        return document._replace(ids=vocabulary.require_embedded(document.ids))
    if not document.strip():
        return Tokens([], [])
    endings = [text for text, token in vocabulary.controls.items() if token in stops]
    if ending := next((text for text in endings if document.rstrip().endswith(text)), None):
        document, stop = document.rstrip().removesuffix(ending), vocabulary.controls[ending]
    # Text that opens with a control token has been through a template already.
    is_written = bool(vocabulary.control.match(document))
    ids = vocabulary.encode(
        document if is_written or allow_controls else marked(document, vocabulary.control, AS_TEXT)
    )
    if ids[:1] != [vocabulary.start] and (vocabulary.adds_start or not is_written):
        ids.insert(0, vocabulary.start)
    return Tokens(vocabulary.require_embedded([*ids, stop]), [0, *[1] * len(ids)])
