"""Typed settings, layered from defaults, a YAML file and `key=value` overrides."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator

from nibble.errors import Refusal
from nibble.system.text import MOST_NESTING, TOO_DEEP, read_text
from nibble.system.trl_names import IN_DISTILLATION, OTHERS_NAMES, RL_ADVICE, answer_to
from nibble.system.yaml_text import parse_yaml

LARGEST = 3e38
LONGEST_SETTINGS = 250_000  # Characters.


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_settings(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown setting {key!r:.60}; {cls._advice(str(key).lower())}")
        return values

    @classmethod
    def _advice(cls, key: str) -> str:
        if key in RL_ADVICE and "group_size" in cls.model_fields:
            return RL_ADVICE[key]
        if "on_policy" in cls.model_fields and key in IN_DISTILLATION:
            return IN_DISTILLATION[key]
        if ours := OTHERS_NAMES.get(key):
            for name in (ours, ours.rpartition(".")[2]):
                if name.partition(".")[0] in cls.model_fields:
                    return f"nibble calls that {name!r}"
            return f"nibble calls that {ours!r}, which does not belong here"
        if "." in key and key.partition(".")[0] in cls.model_fields:
            return "only --set takes dots, so nest it as {}: {{{}: ...}}".format(*key.split(".", 1))
        if answer := answer_to(key):
            return answer
        names = {name: name for name in cls.model_fields}
        for section, field in cls.model_fields.items():
            for name in getattr(field.annotation, "model_fields", ()):
                if name == key:
                    return f"that is '{section}.{key}'"
                names.setdefault(name, f"{section}.{name}")
        close = difflib.get_close_matches(key, names, n=1)
        return f"did you mean {names[close[0]]!r}?" if close else "known: " + ", ".join(cls.model_fields)

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_booleans_from_numbers(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """pydantic would take `lr: yes` for a rate of 1."""
        result = validate(value)
        both_lists = isinstance(value, list | tuple) and isinstance(result, list | tuple)
        for given, taken in zip(value, result, strict=False) if both_lists else [(value, result)]:
            if isinstance(given, bool) and type(taken) in (int, float):
                raise ValueError(f"needs a number, not {str(given).lower()}")
        return result

    @field_validator("*")
    @classmethod
    def _keep_within_fp32(cls, value: Any, field: ValidationInfo) -> Any:
        """A tensor would take it for infinity, and the run would blame its weights."""
        if (
            isinstance(value, float)
            and abs(value) > LARGEST
            and not str(field.field_name).endswith("seconds")
        ):
            raise ValueError(f"{value:g} overflows fp32, whose numbers end at about {LARGEST:g}")
        return value

    @classmethod
    def load(cls, file: Path | None = None, overrides: Sequence[str] = (), **flags: Any) -> Self:
        """Later layers win. A flag that is None was not given."""
        values = read_yaml(file) if file else {}
        for override in overrides:
            values = merge(values, parse_override(override))
        return cls.parse(merge(values, {key: value for key, value in flags.items() if value is not None}))

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] not in ("value_error", "missing"):
                cause += f", not {first['input']!r:.60}"
            where = " ".join(".".join(map(str, first["loc"])).split())
            raise Refusal(f"{where}: {cause}" if where else cause) from None


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def parse_override(override: str) -> dict[str, Any]:
    """`lora.rank=8` becomes `{"lora": {"rank": 8}}`."""
    path, equals, text = override.partition("=")
    keys = [key.strip() for key in path.split(".")]
    if not equals or not all(keys) or not path.isprintable():
        raise Refusal(f"--set takes key=value, not {override!r:.60}")
    if len(keys) > MOST_NESTING:
        raise Refusal(f"--set {path:.60}: {TOO_DEEP}")
    value = parse_yaml(text, f"--set {path}")
    for key in reversed(keys):
        value = {key: value}
    return value


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def read_yaml(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise Refusal(f"there is no settings file {file}")
    values = parse_yaml(read_text(file, LONGEST_SETTINGS), str(file))
    if not isinstance(values, dict | None):
        raise Refusal(f"{file} must hold settings as `name: value` lines")
    return values or {}
