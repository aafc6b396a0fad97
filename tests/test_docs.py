"""The manual: its generated pages are current, and nothing in it or in the code points to a missing place."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    ROOT / "results/README.md",
    *ROOT.glob("docs/**/*.md"),
]


def prose(page, code=lambda block: ""):
    return re.sub(r"(?ms)^ *```.*?^ *```", lambda block: code(block[0]), page.read_text(encoding="utf-8"))


def sections(page):
    """The text under each heading, with that of its subheadings."""
    whole = prose(page, lambda block: block.replace("#", ""))  # A comment is no heading.
    found = re.findall(r"(?ms)^(#+) ([^\n]*)(?=(.*?)(?:^(?!\1#)#+ |\Z))", whole)
    return [(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"), text) for _, title, text in found]


def anchors(page):
    """As GitHub makes them, where a repeated heading gets a number."""
    names = [name for name, _ in sections(page)]
    return {f"{name}-{names[:n].count(name)}".removesuffix("-0") for n, name in enumerate(names)}


def leads_nowhere(target, start):
    path, _, anchor = target.partition("#")
    file = start.parent / path if path else start
    return not file.exists() or (bool(anchor) and anchor not in anchors(file))


def links(page):
    found = re.findall(r'(?:\]\(|src=")([^)"\s]+)', re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in found if "://" not in target]


def test_the_generated_pages_are_what_make_docs_writes(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs/make", tmp_path], check=True)
    made = {str(page.relative_to(tmp_path)): page.read_bytes() for page in tmp_path.rglob("*.*")}
    assert "measurements.md" in made
    assert all(b"Edits here are lost" in text.splitlines()[0] for text in made.values())
    assert [name for name, text in made.items() if (ROOT / "docs" / name).read_bytes() != text] == []


def test_every_relative_link_and_anchor_resolves():
    every = [(page, target) for page in PAGES for target in links(page)]
    assert len(every) > 100
    assert [f"{page.relative_to(ROOT)}: {to}" for page, to in every if leads_nowhere(to, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / target for target in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def test_the_readmes_figures_are_in_the_measurements_that_it_links_to():
    def figures(text):
        return set(re.findall(r"(?<![\w.-])\d+(?:[.,]\d+)+|\b\d{2,}\b", text))

    measured = dict(sections(ROOT / "docs/measurements.md"))
    rows = re.findall(r"(?m)^\|[^|]+\|([^|]+)\|([^|]*measurements\.md#[^|]*)\|$", prose(ROOT / "README.md"))
    assert len(rows) > 4
    for claim, where in rows:
        source = "".join(measured[name] for name in re.findall(r"measurements\.md#([\w-]+)", where))
        assert figures(claim) - figures(source) == set(), claim


def test_every_page_that_the_code_names_exists():
    files = [
        file
        for folder in ("src", "tests", "workflow", "examples")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".smk", ".yaml", ".md", ".html")
    ]
    pattern = re.compile(r"docs/[\w/-]+\.md(?:#[\w-]+)?")
    every = [(file, to) for file in files for to in pattern.findall(file.read_text(encoding="utf-8"))]
    assert len(every) > 10
    assert [f"{file.name}: {to}" for file, to in every if leads_nowhere(to, ROOT / "README.md")] == []
