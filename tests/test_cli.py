import ast
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from typer.main import get_command

import nibble as api
from nibble.cli import app
from nibble.sampling.sglang import server
from nibble.sampling.sglang.settings import SglangSettings
from nibble.system import checkout, extras

RUN = "import sys; sys.modules['torch'] = None; from nibble.cli import main; main()"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sft --model m --data missing.jsonl --out o", "missing.jsonl"),
        ("rl --model m --task mario --out o --set lrr=1", "unknown setting 'lrr'; did you mean 'lr'?"),
        ("rl --model m --task mario --out o --config missing.yaml", "missing.yaml"),
        ("rl --model m --task luigi --out o", "mario or FILE.py:NAME"),
        (
            "base --out o --set shape.hidden_size=100",
            "hidden_size is 100, and NVFP4 needs widths that 16 divides",
        ),
        ("play missing.json", "missing.json"),
    ],
)
def test_a_refusal_is_one_line_with_status_2_before_torch_is_imported(tmp_path, arguments, cause):
    command = [sys.executable, "-c", RUN, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, cause in line, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sft --model ./smoll --data rows.jsonl --out o", "there is no folder smoll; did you mean smol?"),
        ("sft --model smol --adapter tuned --data rows.jsonl --out o", "its adapter is tuned/adapter"),
        ("eval --model tuned --data rows.jsonl", "tuned is not a finished model folder"),
        ("generate Hi --model smol --adapter tuned/adaptor", "did you mean tuned/adapter?"),
        ("chat --model ./smoll", "did you mean smol?"),
        ("serve --model smol --adapter own=tuned", "its adapter is tuned/adapter"),
        ("export --adapter tuned --out o", "its adapter is tuned/adapter"),
        ("quantize ./smoll o", "did you mean smol?"),
    ],
)
def test_a_wrong_model_or_adapter_is_refused_before_torch_is_imported(tmp_path, arguments, cause):
    for file in ("smol/config.json", "tuned/adapter/adapter_config.json", "rows.jsonl"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text('{"prompt": "Hi", "completion": "Ho"}\n')
    command = [sys.executable, "-c", RUN, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_the_version_is_the_projects(nibble):
    version = tomllib.loads((checkout.ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (nibble("--version"), api.__version__) == (f"nibble {version}\n", version)


def test_dir_lists_the_functions_and_none_of_the_modules_own_imports():
    assert [name for name in dir(api) if not name.startswith("_")] == sorted(api.__all__)


@pytest.mark.parametrize("words", [[], ["bench"]])
def test_help_lists_every_command_once_with_its_whole_description(nibble, words):
    printed, group = nibble(*words, "--help"), get_command(app)
    commands = (group.commands["bench"] if words else group).commands
    listed = re.findall(r"(?m)^  ([a-z][\w-]*)  ", printed)
    assert sorted(listed) == sorted(commands) and (words or listed[:2] == ["sft", "rl"])
    for name, command in commands.items():
        assert "".join((name + command.help.split("\n\n")[0]).split()) in "".join(printed.split())


def test_one_who_installed_a_wheel_is_not_sent_to_the_checkout(monkeypatch, tmp_path):
    monkeypatch.setattr(checkout, "ROOT", tmp_path)
    with pytest.raises(api.Refusal, match="is not a program; name a Python that has SGLang"):
        server.find_python(SglangSettings(python=str(tmp_path / "python")))
    assert "pip install" in extras.install_te()


@pytest.mark.parametrize("extra", ["serve", "mario", "te", "workflow", "peers", "datasets"])
def test_a_hint_installs_an_extras_own_packages_into_this_python_and_never_nibble(extra):
    project = tomllib.loads((checkout.ROOT / "pyproject.toml").read_text())["project"]
    wanted = {Requirement(line.partition(";")[0]) for line in project["optional-dependencies"][extra]}
    words = shlex.split(extras.install_extra(extra).split("`")[1])
    assert sys.executable in words[: -len(wanted)] and "nibble-rl" not in " ".join(words)
    assert set(map(Requirement, words[-len(wanted) :])) == wanted


def test_a_message_names_a_path_in_the_checkout_only_through_a_hint():
    def texts(node):
        """But for docstrings, and for a path by itself."""
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
            yield node.value
        is_hint = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("hint")
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            for child in node.args[1:] if is_hint else ast.iter_child_nodes(node):
                yield from texts(child)

    path = re.compile(r"(?<![\w/.-])(docs|environments|examples|tests|src)/\w|`make \w")
    files = list((checkout.ROOT / "src/nibble").rglob("*.py"))
    said = [(file.name, text) for file in files for text in texts(ast.parse(file.read_text()))]
    assert len(said) > 1000 and [(name, text) for name, text in said if path.search(text)] == []
