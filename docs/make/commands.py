"""Every command, as its `--help` describes it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from typer.main import get_command

from nibble.cli import app


class Command(NamedTuple):
    name: str
    summary: str
    parameters: list[str]


def described() -> list[Command]:
    return list(_under(get_command(app), "nibble"))


def _under(command: Any, name: str) -> Iterator[Command]:
    if hasattr(command, "commands"):
        for word in command.list_commands(None):
            yield from _under(command.commands[word], f"{name} {word}")
        return
    parameters = [
        each.opts[0] if each.param_type_name == "option" else each.name.upper()
        for each in command.params
        if not getattr(each, "hidden", False)
    ]
    yield Command(name, _as_text(command.help.partition("\n\n")[0]), parameters or ["ARGS"])


def _as_text(help_text: str) -> str:
    """On one line, with nothing that Markdown would take for a tag or for the end of a cell."""
    return " ".join(help_text.split()).replace("|", r"\|").replace("<", "&lt;")
