"""A model's tokenizer, which tells a control token that a template wrote from its spelling in a text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from nibble.data.auto_tokenizer import AutoTokenizer
from nibble.errors import Refusal

# A mark breaks up a spelling on its way through the template. Letters survive any quoting there.
AS_TEXT, AS_TOKEN = "NIBBLEqTEXTqMARK", "NIBBLEqTOKENqMARK"
_WRITTEN = "NIBBLEqWRITTENqMARK"
_SURROGATE = re.compile("[\ud800-\udfff]")
_BARRED = re.compile("<[|\uff5c].+[|\uff5c]>")  # DeepSeek does not declare its role tokens special.


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # A damaged tokenizer.json raises KeyError, or a bare Exception.
            has_files = any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
            cause = " ".join(str(error).split())[:400] if has_files else "tokenizer.json is missing"
            raise Refusal(f"{folder} has no usable tokenizer: {cause}") from None
        self.backend = self.tokenizer.backend_tokenizer
        added = self.backend.get_added_tokens_decoder()
        # For some families, transformers makes an empty tokenizer where the file is missing.
        if all(number in added for number in range(self.backend.get_vocab_size())):
            raise Refusal(f"{folder} has no usable tokenizer: tokenizer.json is missing or has no vocabulary")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.stops = _stop_tokens(folder, self.tokenizer.eos_token_id)
        self.controls: dict[str, int] = {
            token.content: number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if len(token.content) > 1
            and (token.special or number in self.stops or _BARRED.fullmatch(token.content))
        }
        self.control = any_of(self.controls)
        self.specials = {token.content: number for number, token in added.items() if token.special}
        self.size = max(self.backend.get_vocab().values()) + 1
        """A head may have more rows, which no text can hold."""
        self._folder, self._rows = folder, _stated(folder / "config.json", "vocab_size") or self.size
        self._unembedded = any_of(text for text, token in self.controls.items() if token >= self._rows)

    def encode(self, text: str) -> list[int]:
        backend, text = self._prepare(text)
        return self.require_embedded(backend.encode(text, add_special_tokens=False).ids)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """On every core, and without the offsets that `encode` works out."""
        prepared = list(map(self._prepare, texts))
        encoded = {
            backend: iter(
                backend.encode_batch_fast(
                    [text for its, text in prepared if its is backend], add_special_tokens=False
                )
            )
            for backend in {backend for backend, _ in prepared}
        }
        return [self.require_embedded(next(encoded[backend]).ids) for backend, _ in prepared]

    def encode_apart(
        self, prompts: Sequence[str], answers: Sequence[str]
    ) -> list[tuple[list[int], list[int]]]:
        """No token spans a prompt and its answer, since a server encodes the prompt before there is one."""
        pairs = list(zip(self.encode_all(prompts), self.encode_all(answers), strict=True))
        if not self._adds_a_space:
            return pairs
        wholes = self.encode_all(list(map(str.__add__, prompts, answers)))
        return [
            (first, whole[len(first) :] if whole[: len(first)] == first else second)
            for (first, second), whole in zip(pairs, wholes, strict=True)
        ]

    def require_embedded(self, tokens: list[int]) -> list[int]:
        if self.size > self._rows and (last := max(tokens, default=0)) >= self._rows:
            raise Refusal(
                f"the token {self.backend.id_to_token(last)!r} has the id {last:,}, and the embedding "
                f"has {self._rows:,} rows; resize it, or take the token out of its tokenizer"
            )
        return tokens

    @cached_property
    def start(self) -> int:
        """The token before a document. A model with none of its own saw the end of the one before."""
        known = (self.tokenizer.bos_token_id, _stated(self._folder / "config.json", "bos_token_id"))
        return next((token for token in known if token in self.controls.values()), self.stops[0])

    @cached_property
    def adds_start(self) -> bool:
        return self.tokenizer("a").input_ids[:1] == [self.start]

    def _prepare(self, text: str) -> tuple[Tokenizer, str]:
        """The text without its marks, and the tokenizer that reads it as they said."""
        text = text.replace(AS_TOKEN, "") if AS_TOKEN in text else text
        if half := _SURROGATE.search(text):
            raise Refusal(f"the text has {half[0]!a}, which is only half of a character")
        if AS_TEXT not in text:
            return self.backend, text
        if found := self._unembedded.search(text.replace(AS_TEXT, "")):  # Whoever added it means the token.
            self.require_embedded([self.controls[found[0]]])
        return self._renamed, self.control.sub(lambda found: _WRITTEN + found[0], text).replace(AS_TEXT, "")

    @cached_property
    def _adds_a_space(self) -> bool:
        """As SentencePiece does, before any text that it is given."""
        return self.backend.decode(self.encode("a") * 2) != "aa"

    @cached_property
    def _renamed(self) -> Tokenizer:
        """The same tokenizer, but its control tokens have names that no text holds."""

        def rename(token: str) -> str:
            return _WRITTEN + token if token in self.controls else token

        described = json.loads(self.backend.to_str())
        for token in described["added_tokens"]:
            token["content"] = rename(token["content"])
        model = described["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {rename(token): number for token, number in model["vocab"].items()}
        else:
            model["vocab"] = [[rename(token), score] for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = rename(model["unk_token"])
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if self.controls.keys().isdisjoint([*pair, "".join(pair)])
            ]
        return Tokenizer.from_str(json.dumps(described))


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def marked(value: Any, spellings: re.Pattern[str], mark: str) -> Any:
    """`value` with `mark` inside each of `spellings`, in every text that it holds."""
    if isinstance(value, str):
        return spellings.sub(lambda found: found[0][0] + mark + found[0][1:], value)
    if isinstance(value, dict):
        return {marked(key, spellings, mark): marked(item, spellings, mark) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [marked(item, spellings, mark) for item in value]
    return value


def _stop_tokens(folder: Path, tokenizer_stop: int | None) -> list[int]:
    stops = [] if tokenizer_stop is None else [tokenizer_stop]
    for file in (folder / "generation_config.json", folder / "config.json"):
        if (listed := _stated(file, "eos_token_id")) is not None:
            stops += listed if isinstance(listed, list) else [listed]
    if not stops:
        raise Refusal(f"{folder} names no stop token; set eos_token_id in its generation_config.json")
    return stops


def _stated(file: Path, key: str) -> Any:
    stated = json.loads(file.read_bytes()) if file.is_file() else {}
    wrapped = stated.get("text_config")
    return wrapped.get(key) if stated.get(key) is None and isinstance(wrapped, dict) else stated.get(key)
