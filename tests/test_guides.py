"""The manual's commands exist, and the README and the guides run as they are written, on a tiny model."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import snakemake.cli
from real_templates import write_model
from serving import serve_command
from test_docs import PAGES, ROOT
from typer.main import get_command
from typer.testing import CliRunner

from nibble.cli import app
from nibble.experiment.cluster.needs import describe_needs
from nibble.experiment.runs import Runs
from nibble.server.settings import ServerSettings
from nibble.train.rl.command_settings import RlCommandSettings

GUIDES = sorted(ROOT.glob("docs/guide/*.md"))
FIRST_GUIDES = [ROOT / f"docs/guide/{name}.md" for name in ("fine-tune", "rl")]
IN_ORDER = dict.fromkeys([ROOT / "README.md", *FIRST_GUIDES, *GUIDES, ROOT / "docs/reference/python.md"])
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "nvidia/Qwen3-30B-A3B-NVFP4", "Qwen/Qwen3-30B-A3B")
MODEL_WITH_TOOLS = "Qwen/Qwen3-0.6B"
ADDRESS = "http://127.0.0.1:8000"
ONLY_PARSED = re.compile(r"nibble (doctor|bench calibration|serve .*--host)")
"""They need GPUs or a real model's size, or would listen beyond loopback."""
NOT_RUN = re.compile(
    r"make |pip |nix |site=|export (HF_HOME|NIBBLE_API_KEY)=|vllm |curl http://localhost:30000"
    r"|python (examples/|-m sglang|-m tinker_cookbook)"
)
"""Installing, other projects' programs, and the examples, which download their models."""


def blocks(page):
    return re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"))


def steps(page):
    """Each script and command, with the lines that the page shows after it."""
    found = []
    for kind, text in blocks(page):
        lines = [line.strip() for line in re.sub(r"\\\n\s*", "", text).splitlines()]
        if kind == "python":
            found.append(("python", text, []))
        for line in lines if kind in ("sh", "console", "") else ():
            if kind == "sh" or line.startswith("$ "):
                found.append(("sh", re.sub(r"^\$ |^srun .*? (?=nibble)", "", line), []))
            elif found:
                found[-1][2].append(line)
    return found


def command_of(words):
    command = get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def commands(pages, program):
    every = [(page, text, shown) for page in pages for kind, text, shown in steps(page) if kind == "sh"]
    return [
        (page, shlex.split(text, comments=True)[1:], shown)
        for page, text, shown in every
        if text.startswith(f"{program} ")
    ]


def test_every_command_in_the_manual_has_only_flags_that_exist():
    every = commands(PAGES, "nibble")
    assert len(every) > 40
    unknown = []
    for page, words, _ in every:
        command, words = command_of(words)
        known = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        if not command.context_settings.get("ignore_unknown_options"):
            unknown += [f"{page.name}: {command.name} {flag}" for flag in flags - known]
    assert unknown == []


def test_the_guides_commands_that_cannot_run_here_are_parsed_with_their_settings():
    every = [words for _, words, _ in commands(GUIDES, "nibble")]
    every = [words for words in every if ONLY_PARSED.match(shlex.join(["nibble", *words]))]
    assert len(every) == 3
    for command, words in map(command_of, every):
        given = command.make_context(command.name, words).params
        if kind := {"doctor": RlCommandSettings, "serve": ServerSettings}.get(command.name):
            kind.load(None, given["overrides"] or ())


def test_each_command_and_choice_of_the_cluster_guide_makes_a_rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("results/runs/glm52/nvfp4").mkdir(parents=True)  # As the guide's first run leaves it.
    page, parser = ROOT / "docs/guide/cluster.md", snakemake.cli.get_argument_parser()
    choices = re.findall(r"(?m)^\|.*\| `(.*=.*)` \|$", page.read_text(encoding="utf-8"))
    every = [(words, shown) for _, words, shown in commands([page], "snakemake")]
    every += [(["--config", *shlex.split(choice)], []) for choice in choices]
    assert len(every) > 12
    rules = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("workflow/rules/*.smk"))
    for words, shown in every:
        given = parser.parse_args([word for word in words if word != "$site"])
        assert all(f"rule {target}:" in rules for target in given.targets or ())
        runs = Runs(ROOT / "workflow/rigs", {"rig": "glm52"} | snakemake.cli.parse_config(given.config))
        assert set(shown) <= {"...", f"Rig: {runs.rig.rig}", *describe_needs(runs)}


def without_figures(line):
    return re.sub(r"[\d.]*\d", "0", line).split()


def run_nibble(words, shown):
    """Returns whether the page shows what it printed, other than a model's answer, and so was compared."""
    typed = "".join(f"{line[2:]}\n" for line in shown if line.startswith("> "))
    result = CliRunner().invoke(app, words, typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    if not shown or {"generate", "chat", "--show"} & set(words):
        return False
    line = without_figures(shown[0] if shown[-1] == "..." else shown[-1])
    printed = (without_figures(each)[: len(line)] for each in result.output.splitlines())
    assert line in printed, result.output  # A model with experts has more columns.
    return True


def run_page(page, stand_ins, monkeypatch):
    """A guide shows its command first and then the files that it reads. A server lasts to the page's end."""
    compared, stand_ins = 0, dict(stand_ins)
    with ExitStack() as servers:
        for kind, text, shown in sorted(steps(page), key=lambda step: not step[1].startswith("# ")):
            for name, stand_in in stand_ins.items():
                text = text.replace(name, str(stand_in))
            if file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text)
            elif kind == "python":
                exec(text, {"__name__": "script"})
            elif NOT_RUN.match(text) or ONLY_PARSED.match(text) or text.startswith("snakemake "):
                continue
            else:
                match shlex.split(text, comments=True):
                    case ["nibble", "serve", *words]:
                        _, stand_ins[ADDRESS] = servers.enter_context(serve_command(*words))
                    case ["nibble", *words]:
                        compared += run_nibble(words, shown)
                    case ["export", *variables]:
                        for variable in variables:
                            monkeypatch.setenv(*variable.split("="))
                    case ["curl", url, *_] as words if url.startswith(stand_ins[ADDRESS]):
                        assert json.loads(subprocess.check_output(words))["usage"]["completion_tokens"] > 0
                    case ["echo", line, ">", file]:
                        Path(file).write_text(f"{line}\n")
                    case _:
                        pytest.fail(f"{page.name} has a command that no test runs: {text}")
    return compared


@pytest.mark.slow
def test_the_readme_and_the_guides_run_in_one_folder_and_end_as_they_show(glm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or PEFT asks the Hub about a local folder.
    with_tools = write_model(shutil.copytree(glm, tmp_path / "with-tools"), "qwen3")
    stand_ins = dict.fromkeys(MODELS, glm) | {MODEL_WITH_TOOLS: with_tools}
    assert sum(run_page(page, stand_ins, monkeypatch) for page in IN_ORDER) == 10
