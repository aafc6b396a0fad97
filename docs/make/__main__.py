"""Writes the manual's generated pages: `python docs/make [FOLDER]`, by default into docs/."""

import sys
from pathlib import Path

import checkpoints
import commands
import measurements
import settings
from jinja2 import Environment, FileSystemLoader, StrictUndefined

HERE = Path(__file__).parent
PAGES = {
    "measurements.md": measurements.READERS,
    "speed.svg": measurements.READERS,
    "reference/checkpoint-table.md": {"rows": checkpoints.described(), "counts": checkpoints.COUNTS},
    "reference/commands.md": {"commands": commands.described()},
    "reference/settings.md": {"settings": settings.described()},
}

environment = Environment(
    loader=FileSystemLoader(HERE / "templates"),
    undefined=StrictUndefined,  # A record that has lost a field fails here, and leaves no blank.
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
environment.filters |= measurements.FILTERS
folder = Path(sys.argv[1]) if sys.argv[1:] else HERE.parent
for name, values in PAGES.items():
    page = folder / name
    text = environment.get_template(f"{page.name}.jinja", globals=values).render()
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text, encoding="utf-8")
