"""What is true of one family is said in that family's file."""

import ast
from pathlib import Path

import pytest

import nibble
from nibble.model.families import supported

SOURCE = Path(nibble.__file__).parent
FAMILIES = tuple(name.removesuffix("_text") for name in supported())


def branches(code):
    """The lines that hold a family's name as a value, or that compare a `model_type` with anything."""
    tree = ast.parse(code)
    written = {
        id(value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if getattr(key, "value", None) == "model_type"
    }
    for node in ast.walk(tree):
        values = [node.value] if isinstance(node, ast.Constant) and id(node) not in written else []
        decides = isinstance(node, ast.Compare) or getattr(node, "attr", "") in ("startswith", "endswith")
        asked = [getattr(each, "value", None) for each in ast.walk(node)] if decides else []
        if "model_type" in asked or any(str(value).removesuffix("_text") in FAMILIES for value in values):
            yield node.lineno


@pytest.mark.parametrize(
    ("code", "is_branch"),
    [
        ('if config.get("model_type") == "unheard_of": ...', True),
        ('str(config["model_type"]).startswith("gem")', True),
        ('KINDS = {"gemma4": 1}', True),
        ('if family in ("gpt_oss", "other"): ...', True),
        ('config = {"model_type": "llama"}; print(config["model_type"])', False),
    ],
)
def test_a_branch_is_told_from_a_mention(code, is_branch):
    assert any(branches(code)) == is_branch


def test_no_file_outside_the_families_branches_on_a_model_type():
    files = {file: file.read_text() for file in SOURCE.rglob("*.py") if file.parent.name != "families"}
    suspects = [
        file for file, code in files.items() if any(word in code for word in ("model_type", *FAMILIES))
    ]
    assert not [f"{file}:{line}" for file in suspects for line in branches(files[file])]
