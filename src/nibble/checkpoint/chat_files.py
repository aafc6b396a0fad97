"""The small files that decide how another program prompts a model, and where it stops."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibble.checkpoint.adapter import trained_template
from nibble.checkpoint.folder import CONFIG, read_json, text_config_of
from nibble.errors import Refusal
from nibble.system.files import remove_from, write_json, write_text
from nibble.system.progress import notice

TEMPLATE, NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
GENERATION, TOKENIZER = "generation_config.json", "tokenizer_config.json"


@dataclass(frozen=True)
class ChatFiles:
    """A base's tokenizer, template and generation config, as they were in an adapter's training."""

    tokenizer: Any = field(repr=False)
    generation: dict[str, Any]
    new_stops: list[int] = field(default_factory=list)
    """Tokens that end the trained model's turn, and at which the base's own files would not stop."""
    templates: dict[str, str] = field(default_factory=dict, repr=False)
    """By name. It is empty if the base's own write the same prompts."""
    eos_token: str | None = None
    """In place of the tokenizer's."""

    @staticmethod
    def of(base: Path, adapter: Path) -> "ChatFiles | None":
        """None for a base with no tokenizer."""
        # transformers takes seconds to import, which the other commands on checkpoints need not wait for.
        from nibble.data.template import Template
        from nibble.data.vocabulary import Vocabulary

        arguments, generation = trained_template(adapter), _generation_config(base)
        try:
            template = Template(base, **arguments or {"options": {}})
        except Refusal as refusal:
            if (
                arguments and "source" in arguments
            ):  # It was trained on chats, with files that this base lacks.
                notice(
                    f"warning: the export lacks the template and stop token of its training, since {refusal}"
                )
            with suppress(Refusal):
                return ChatFiles(Vocabulary(base).tokenizer, generation)
            return None
        tokenizer, listed = template.tokenizer, generation.get("eos_token_id")
        listed = [listed] if isinstance(listed, int) else list(listed or ())
        new_stops = sorted(template.stop_tokens - {*listed})
        if new_stops:
            generation["eos_token_id"] = list(dict.fromkeys([template.end_of_turn, *listed, *new_stops]))
        defaults, eos_token = dict(template.options), None
        if template.end_of_turn in new_stops and template.end_of_turn != tokenizer.eos_token_id:
            eos_token = tokenizer.convert_ids_to_tokens(template.end_of_turn)
        own = tokenizer.chat_template
        own = own if isinstance(own, dict) else {"default": own} if own else {}
        as_option = defaults.pop("chat_template", None)
        given = template.source or as_option
        # A template that writes `eos_token` must go on writing the one that it was trained with.
        pinned = {"eos_token": tokenizer.eos_token} if eos_token else {}
        texts = {"default": own.get(given, given)} if given else own
        templates = {name: with_defaults(text, defaults, pinned) for name, text in texts.items()}
        return ChatFiles(tokenizer, generation, new_stops, {} if templates == own else templates, eos_token)

    @property
    def names(self) -> list[str]:
        """Of the files that `amend` may add."""
        return [GENERATION, TEMPLATE, *(f"{NAMED_TEMPLATES}/{name}.jinja" for name in self.templates)]

    def write(self, folder: Path) -> None:
        """Into a folder with no config.json, where only a tokenizer saved anew is sure to get its class."""
        self.tokenizer.save_pretrained(folder)
        write_json(folder / GENERATION, self.generation)
        self.amend(folder)

    def amend(self, folder: Path) -> None:
        """Changes the copies of the base's files in `folder`."""
        if self.new_stops:
            write_json(folder / GENERATION, self.generation)
        if self.eos_token:
            for name in (TOKENIZER, "special_tokens_map.json"):
                _change(folder / name, eos_token=self.eos_token)
        if not self.templates:
            return
        named = folder / NAMED_TEMPLATES
        remove_from(named, [file.name for file in named.glob("*.jinja")])
        for name, text in self.templates.items():
            write_text(folder / TEMPLATE if name == "default" else named / f"{name}.jinja", text)
        for name in (TOKENIZER, "chat_template.json"):  # Where older programs, and processors, look first.
            if (folder / name).is_file() and "chat_template" in read_json(folder / name):
                listed = [{"name": key, "template": text} for key, text in self.templates.items()]
                _change(folder / name, chat_template=listed if listed[1:] else listed[0]["template"])


def with_defaults(template: str, defaults: Mapping[str, Any], pinned: Mapping[str, Any]) -> str:
    """A template that takes `defaults` where a request gives no value. Jinja reads a JSON value's `repr`."""
    lines = [
        f"{{%- if {name} is not defined or {name} is none %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in defaults.items()
        if name.isidentifier() and name in template
    ]
    lines += [f"{{%- set {name} = {value!r} %}}\n" for name, value in pinned.items() if name in template]
    return "".join(lines) + template


def _generation_config(base: Path) -> dict[str, Any]:
    if (base / GENERATION).is_file():
        # With this key, transformers would take the stop tokens from config.json again.
        return {
            key: value for key, value in read_json(base / GENERATION).items() if key != "_from_model_config"
        }
    config = read_json(base / CONFIG)
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {key: c[key] for c in (text_config_of(config), config) for key in keys if c.get(key) is not None}


def _change(file: Path, **values: Any) -> None:
    if file.is_file():
        write_json(file, read_json(file) | values)
