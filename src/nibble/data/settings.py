"""How chats become tokens."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from nibble.settings import Settings

# transformers would take these for arguments of its own, and the template would never see them.
_RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


class TemplateSettings(Settings):
    template_options: dict[str, Any] = Field(default_factory=lambda: {"enable_thinking": False})
    """Passed to the chat template. One that it never reads gets a warning."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file to use in place of the model's own template."""
    allow_control_tokens: bool = False
    """Read a control token's spelling in the data as that token, and not as text."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _take_paths(cls, value: Any) -> Any:
        return value.__fspath__() if hasattr(value, "__fspath__") else value

    @field_validator("template_options")
    @classmethod
    def _are_for_the_template(cls, options: dict[str, Any]) -> dict[str, Any]:
        return check_options(options)


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    if reserved := sorted(_RESERVED & options.keys()):
        raise ValueError(f"{reserved[0]} is set by nibble, and is no option of a chat template")
    for switch in ("enable_thinking", "thinking"):
        if isinstance(given := options.get(switch), str) and (
            switch != "thinking" or given.lower() == "false"
        ):
            raise ValueError(f"{switch} needs true or false; a template takes any text for true")
    try:
        json.dumps(options, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("takes only what JSON can hold, since it is stored with the adapter") from None
    return options


class RowSettings(TemplateSettings):
    columns: dict[str, str] = Field(default_factory=dict)
    """The data's own name for a column that nibble knows, as in `columns.prompt=question`. See
    docs/reference/data.md#other-names."""
    replace_untrained_stop: bool = True
    """If the base never learned the token that ends the template's turns, end them with one that it did."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of chats or prompts that is kept back, rounded down, and at most 256. They are the same under
    every seed. With `--eval-data`, all of that is evaluated instead."""
    keep_copies_together: bool = True
    """Copies of one chat or prompt are all trained on, or all held out."""
    max_length: PositiveInt | None = None
    """The most tokens of a chat, or of a prompt plus `max_tokens`. An episode that outgrows it is cut. Unset,
    it is what the model and the memory allow."""
    too_long: Literal["drop", "cut", "refuse"] | None = None
    """What becomes of a row past that limit. Unset, such rows are left out if they are at most 1% of the
    data, and otherwise refused. `cut` keeps a chat's start, and takes the middle out of a prompt."""

    def longest(self, positions: int) -> int:
        """The most tokens in a sequence, for a model with this many positions."""
        return min(self.max_length or positions, positions)
