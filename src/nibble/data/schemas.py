"""A row's tools as JSON schemas, from the forms of OpenAI, Anthropic, Gemini, ShareGPT and xLAM."""

import re
from typing import Any

from nibble.data.messages import read_list
from nibble.data.row import Row
from nibble.system.text import parse_json

TOOL_COLUMNS = ("tools", "functions")

_KINDS = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    **{kind: kind for kind in ("string", "integer", "number", "boolean", "array", "object")},
}
_HINT = re.compile(r"\s*(\w+)(?:\[(.*)\])?", re.S)


def read_tools(row: Row) -> list[Any] | None:
    """Only the `tools` of a row of `messages` may stay unwrapped, since a user's template may want that."""
    tools = []
    for column in TOOL_COLUMNS:
        for given in read_list(row, column, one_will_do=True):
            tool = parse_json(given, f"{row.origin}, in {column}") if isinstance(given, str) else given
            if not isinstance(tool, dict):
                raise row.refuse(f"{column} must hold the schema of each tool, not {tool!r:.40}")
            must_wrap = column != "tools" or row.get("conversations") is not None
            declared = tool.get("functionDeclarations") or tool.get("function_declarations")
            for each in declared if isinstance(declared, list) else [tool]:
                whole = as_schema(each, row.origin, must_wrap or each is not tool)
                if column == "tools" or whole not in tools:
                    tools.append(whole)
    return tools or None


def as_schema(tool: Any, origin: str, must_wrap: bool = True) -> Any:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    whole = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if isinstance(parameters := whole.get("parameters"), str) and parameters.strip():
        parameters = whole["parameters"] = parse_json(parameters, f"{origin}, in a tool's parameters")
    if isinstance(parameters, dict) and _is_by_name(parameters):
        whole["parameters"] = _from_hints(parameters)
    if function is not tool:
        return tool | {"function": whole}
    return wrapped(whole) if must_wrap or whole != tool else tool


def wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's Responses API has the type beside the name."""
    function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
    return {"type": "function", "function": function}


def _is_by_name(parameters: dict[str, Any]) -> bool:
    """xLAM lists each parameter directly, even one that is called `type` or `properties`."""
    hints = [each.get("type") if isinstance(each, dict) else None for each in parameters.values()]
    return bool(hints) and all(isinstance(hint, str) for hint in hints)


def _from_hints(parameters: dict[str, Any]) -> dict[str, Any]:
    properties, required = {}, []
    for name, given in parameters.items():
        rest = {key: value for key, value in given.items() if key not in ("type", "required")}
        properties[name] = _of_hint(given["type"]) | rest
        may_lack = "default" in given or re.search("optional|default", given["type"], re.I)
        if given.get("required", not may_lack):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _of_hint(hint: str) -> dict[str, Any]:
    """`List[int], optional`. One that JSON has no type for allows any."""
    found = _HINT.match(hint)
    outer, inner = (found[1].lower(), found[2]) if found else ("", None)
    if outer == "optional" and inner:
        return _of_hint(inner)
    if outer not in _KINDS:
        return {}
    items = _of_hint(inner) if inner and outer in ("list", "set") else {}
    return {"type": _KINDS[outer], **({"items": items} if items else {})}
