"""YAML, parsed by PyYAML, with our own rules for numbers, keys and size.

No library reads settings as they are meant. PyYAML alone takes 1e-5 for text, 010 for eight and 1:30 for
ninety, and OmegaConf shares the last two. ruamel.yaml takes `off` for text, which a chat template would take
for true, and 2025-01-02 for a date.
"""

import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import yaml

from nibble.errors import Refusal
from nibble.system.text import MOST_NESTING, TOO_DEEP

MOST_VALUES = 20_000
"""With every alias written out, since a few lines of them can stand for billions."""

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_KEPT_TAGS = {_TAG + name for name in ("null", "bool", "merge", "map", "seq")}


def parse_yaml(text: str, origin: str) -> Any:
    """Holds nothing but what JSON could: text keys, lists, text, numbers, booleans and None."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark, opened = error.problem_mark, error.context_mark
        cause = error.problem or ""
        if "'\\t'" in cause:
            cause = "a tab; YAML takes only spaces"
        elif error.context and opened:
            cause += f" ({error.context}, from line {opened.line + 1})"
        line = f", line {mark.line + 1}" if mark else ""
        raise Refusal(f"{origin}{line}: not valid YAML: {cause:.200}") from None
    except RecursionError:
        raise Refusal(f"{origin}: not valid YAML: {TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Refusal(f"{origin}: not valid YAML: {' '.join(str(error).split()):.200}") from None


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and _FLOAT.fullmatch(value):
            return _TAG + ("int" if _INTEGER.fullmatch(value) else "float")
        tag = super().resolve(kind, value, implicit)
        return tag if tag in _KEPT_TAGS else _TAG + "str"

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if getattr(event, "tag", None):
            raise _fault(event, f"the tag {event.tag!r:.60} is not read; put text in quotes")
        return super().compose_node(parent, index)

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """JSON writes an emoji as two escapes, which PyYAML leaves as two halves."""
        node = super().compose_scalar_node(anchor)
        try:
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise _fault(node, f"{node.value!a:.40} holds only half of a character") from None
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for number, (key, value) in enumerate(node.value):
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a name must be text; put a value that starts with { or [ in quotes")
            if key.tag == _TAG + "merge":
                continue
            if key.value in lines:
                raise _fault(key, f"{key.value!r:.40} was already given on line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
            node.value[number] = yaml.ScalarNode(_TAG + "str", key.value, key.start_mark), value
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Checks the limits first, while an alias is still one node. `<<` would copy what it names."""
        level, values = [node], 1
        for _ in range(MOST_NESTING):
            level = list(islice(chain.from_iterable(map(_children, level)), MOST_VALUES))
            if (values := values + len(level)) > MOST_VALUES:
                raise _fault(node, f"more than the limit of {MOST_VALUES:,} values, with aliases written out")
        if level:
            raise _fault(level[-1], f"{TOO_DEEP}, or an alias is inside what it names")
        return super().construct_document(node)


def _children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _fault(at: Any, cause: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=at.start_mark)


_Loader.add_constructor(_TAG + "int", lambda loader, node: int(node.value.replace("_", "")))
