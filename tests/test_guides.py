"""The manual's commands exist, and the first guides run as they are written, on a tiny model."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from serving import serve_command
from test_docs import PAGES, ROOT
from typer.main import get_command

from nibble.cli import app

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page):
    return re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"))


def commands(kind, text):
    if kind not in ("sh", "console"):
        return []
    lines = re.findall(r"(?m)^ *(?:\$ )?nibble (.*)", text.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_in_the_manual_has_only_flags_that_exist():
    root = get_command(app)
    every = [(page, words) for page in PAGES for block in blocks(page) for words in commands(*block)]
    assert len(every) > 50
    unknown = []
    for page, words in every:
        command = root
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        if not command.context_settings.get("ignore_unknown_options"):
            unknown += [f"{page.name}: {command.name} {flag}" for flag in flags - known]
    assert unknown == []


def without_figures(line):
    return re.sub(r"[\d.]*\d", "0", line).split()


def run_readme(glm, nibble):
    _, (_, script), example, (_, request) = blocks(ROOT / "README.md")
    exec(script, {})
    *trainings, (_, *served) = commands("sh", example[1].replace(MODEL, str(glm)))
    for words in trainings:
        nibble(*words)
    with serve_command(*served) as (_, url):
        answer = subprocess.check_output(request.replace("http://127.0.0.1:8000", url), shell=True)
    assert json.loads(answer)["usage"]["completion_tokens"] > 0


@pytest.mark.slow
def test_the_readme_and_the_guides_run_in_one_folder_and_end_as_they_show(glm, nibble, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or PEFT asks the Hub about a local folder.
    run_readme(glm, nibble)
    compared = 0
    for name in (
        "guide/fine-tune",
        "guide/rl",
        "guide/dpo",
        "guide/distill",
        "guide/own-loop",
        "guide/serve",
        "reference/python",
    ):
        found = [(kind, text.replace(MODEL, str(glm))) for kind, text in blocks(ROOT / f"docs/{name}.md")]
        scripts = [text for kind, text in found if kind == "python"]
        # A guide shows its command first, and then the files that the command reads.
        for script in scripts if name in ("guide/fine-tune", "guide/rl", "guide/dpo") else ():
            if file := re.match(r"# (\w+\.py)\n", script):
                Path(file[1]).write_text(script)
            else:
                exec(script, {})
        for kind, text in found:
            for words in commands(kind, text):
                printed = nibble(*words)
            if not kind and "--show" not in words:
                assert without_figures(text.splitlines()[-1]) in map(without_figures, printed.splitlines())
                compared += 1
        for script in scripts if name in ("guide/own-loop", "guide/serve", "reference/python") else ():
            exec(script, {})
    assert compared == 8
