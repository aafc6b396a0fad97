"""Notices a tool that never works. Its errors go back to the model, so nothing else would."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nibble.errors import Refusal
from nibble.system.progress import notice
from nibble.tasks.environment import ToolUse

LEAST_GROUPS = 3  # One group's episodes may all make the same mistake.


@dataclass
class _Errors:
    count: int = 0
    groups: set[int] = field(default_factory=set)
    last: str = ""
    were_told: bool = False


class ToolErrors:
    def __init__(self, most: int | None) -> None:
        self._most, self._worked = most, set[str]()
        self._errors: dict[str, _Errors] = defaultdict(_Errors)

    def count(self, uses: Sequence[ToolUse], group: int) -> None:
        """A call that the model got wrong says nothing about the tool."""
        for use in uses:
            if not use.failed:
                self._worked.add(use.name)
            elif use.is_valid and use.error and use.name not in self._worked:
                errors = self._errors[use.name]
                errors.count, errors.last = errors.count + 1, use.error
                errors.groups |= {group} if len(errors.groups) < LEAST_GROUPS else set()

    def require_working(self, memory: dict[str, Any]) -> None:
        """`memory` is saved with the run, and keeps the names of the tools that have worked."""
        self._worked.update(memory.get("tools_that_worked", ()))
        if self._worked:
            memory["tools_that_worked"] = sorted(self._worked)
        for name in sorted(self._errors.keys() - self._worked):
            errors = self._errors[name]
            if self._most and errors.count >= self._most and len(errors.groups) >= LEAST_GROUPS:
                raise Refusal(
                    f"the tool {name} has failed in all of its {errors.count} calls. The last time, it "
                    f"{errors.last}. If the model has yet to learn its use, set max_tool_errors=null"
                )
            if not errors.were_told:
                errors.were_told = True
                notice(f"Warning: the tool {name} has not worked yet. It {errors.last}.")
