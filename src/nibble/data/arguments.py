"""A call's arguments as the types that its tool declares. What has one plain meaning is converted."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nibble.data.calls import kinds_of
from nibble.errors import Refusal
from nibble.system.text import parse_loosely

_EXACT = {"null": type(None), "boolean": bool, "integer": int, "number": float, "string": str}
_EXACT |= {"array": list, "object": dict}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def typed_arguments(arguments: Mapping[str, Any], tool: Mapping[str, Any]) -> dict[str, Any]:
    """`tool` is its JSON schema. A refusal is worded for the model. The call itself judges the names."""
    known = (tool.get("function", tool).get("parameters") or {}).get("properties") or {}
    return {name: _typed(value, known.get(name), name) for name, value in arguments.items()}


def _typed(value: Any, schema: Any, name: str) -> Any:
    if not isinstance(schema, Mapping) or (value is None and schema.get("nullable")):
        return value
    kinds = kinds_of(schema) & _EXACT.keys()
    if choices := [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        # A value that fits one choice as it is must not be converted to fit an earlier one.
        own = {kind for kind, exact in _EXACT.items() if type(value) is exact}
        for choice in sorted(choices, key=lambda choice: own.isdisjoint(kinds_of(choice))):
            with suppress(Refusal):
                return _typed(value, choice, name)
        raise _misfit(value, kinds, name)
    if kinds:
        declared = schema.get("type")
        is_real = "number" in kinds and "integer" not in (declared if isinstance(declared, list) else ())
        value = _converted(value, kinds - {"integer"} if is_real else kinds, name)
    if "enum" in schema and value not in schema["enum"] and not (value is None and "null" in kinds):
        raise Refusal(f"{name} must be one of {', '.join(map(repr, schema['enum']))}, not {value!r:.40}")
    if isinstance(value, list):
        each = schema.get("prefixItems") or [schema.get("items")] * len(value)
        if len(each) != len(value):
            raise Refusal(f"{name} must have {len(each)} items, not {len(value)}")
        return [_typed(item, each[n], f"{name}[{n}]") for n, item in enumerate(value)]
    if isinstance(value, dict):
        named, rest = schema.get("properties") or {}, schema.get("additionalProperties")
        return {key: _typed(item, named.get(key, rest), f"{name}[{key!r}]") for key, item in value.items()}
    return value


def _converted(given: Any, kinds: set[str], name: str) -> Any:
    types, value = {_EXACT[kind] for kind in kinds}, given
    if isinstance(value, str) and str not in types:
        with suppress(Refusal):
            word = value.strip().lower()
            value = _WORDS[word] if word in _WORDS else parse_loosely(value, name)
    if type(value) in types and not (isinstance(value, float) and not math.isfinite(value)):
        return value
    if type(value) is float and int in types and value.is_integer():
        return int(value)
    if type(value) is int and float in types and abs(value) < 1e308:
        return float(value)
    if type(value) is int and str in types:
        return str(value)
    raise _misfit(given, kinds, name)


def _misfit(value: Any, kinds: set[str], name: str) -> Refusal:
    return Refusal(f"{name} must be of type {' or '.join(sorted(kinds))}, not {value!r:.40}")
