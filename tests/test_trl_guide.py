"""docs/guide/trl.md names only what exists, on both sides, and its script runs."""

import dataclasses
import inspect
import json
import re
from functools import reduce
from itertools import product
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

import nibble
from nibble.model.settings import LoraSettings
from nibble.system.trl_names import OTHERS_NAMES
from nibble.system.yaml_text import parse_yaml
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.settings import DpoSettings, SftSettings

trl = pytest.importorskip("trl")

PAGE = (Path(__file__).parents[1] / "docs/guide/trl.md").read_text(encoding="utf-8")
SFT, RL = (nibble.sft, SftSettings), (nibble.rl, RlCommandSettings)
OURS = {"SFTTrainer": SFT, "SFTConfig": SFT, "LoraConfig": SFT, "GRPOTrainer": RL, "GRPOConfig": RL}
OURS["DPOConfig"] = nibble.dpo, DpoSettings
TABLES = {
    title: [line.strip("| ").split(" |") for line in body.splitlines() if line.startswith("| `")]
    for title, body in re.findall(r"(?ms)^## (.+?)\n(.*?)(?=^## |\Z)", PAGE)
}
DEFAULTS = TABLES.pop("Defaults that differ")


def their_class(name):
    return getattr(peft if name == "LoraConfig" else trl, name)


def named(cell):
    return re.findall(r"`(.+?)`", cell)


def is_theirs(owner, entry):
    name, _, value = entry.partition("=")
    if name not in inspect.signature(their_class(owner).__init__).parameters:
        return False
    fields = dataclasses.fields(their_class(owner)) if value else ()
    return all(value.strip('"') in field.metadata["help"] for field in fields if field.name == name)


def is_ours(owner, entry):
    (function, settings), name = OURS[owner], entry.partition("=")[0]
    if name in inspect.signature(function).parameters:
        return True
    found = settings.load(None, [entry] if "=" in entry else []).model_dump()
    return reduce(lambda held, key: held.get(key, ...), name.split("."), found) is not ...


@pytest.mark.parametrize("title", TABLES)
def test_every_name_exists_on_its_side(title):
    owners = title.split(" and ")
    holds = any if "Trainer" in title else all  # Only one of the trainers takes rewards.
    assert TABLES[title]
    for theirs, ours, *_ in TABLES[title]:
        for entry in named(theirs):
            assert holds(is_theirs(owner, entry) for owner in owners), entry
        for entry in named(ours):
            assert holds(is_ours(owner, entry) for owner in owners), entry


def test_the_defaults_are_those_of_both_libraries():
    assert DEFAULTS
    for theirs, their_default, ours, our_default in DEFAULTS:
        owner, name = named(theirs)[0].split(".")
        found = their_class(owner).__dataclass_fields__[name].default
        assert found == parse_yaml(their_default, name)
        assert reduce(getattr, named(ours)[0].split("."), OURS[owner][1]()) == parse_yaml(our_default, name)


def test_the_advice_on_an_unknown_setting_names_real_ones():
    assert all(is_ours("SFTConfig", ours) or is_ours("GRPOConfig", ours) for ours in OTHERS_NAMES.values())


@pytest.mark.parametrize("owner", ["SFTConfig", "GRPOConfig", "DPOConfig", "LoraConfig"])
def test_no_name_of_theirs_is_answered_with_the_nearest_spelling(owner):
    kinds = [SftSettings, RlCommandSettings, DpoSettings, *[LoraSettings] * (owner == "LoraConfig")]
    for kind, field in product(kinds, dataclasses.fields(their_class(owner))):
        if field.name not in kind.model_fields:
            with pytest.raises(nibble.Refusal) as refusal:
                kind.parse({field.name: 1})
            assert not re.search("did you mean|known: ", str(refusal.value))


def test_the_ported_script_trains_and_merges(glm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = re.findall(r"(?s)```python\n(.*?)```", PAGE)[0]
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(glm)), {"__name__": "script"})
    assert len(Path("doubles-sft/metrics.jsonl").read_text().splitlines()) == 4
    assert {"reward/correct", "reward/brief"} < json.loads(Path("doubles-rl/evaluation.json").read_text())[
        "after"
    ].keys()
    before, after = (AutoModelForCausalLM.from_pretrained(each).model.layers[0] for each in (glm, "doubles"))
    assert not before.self_attn.o_proj.weight.equal(after.self_attn.o_proj.weight)
