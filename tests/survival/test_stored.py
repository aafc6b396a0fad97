"""Folders as each released format version wrote them. Never edit one; add a folder for a new version.

No weights are kept. Each safetensors file is stored as its header, and every tensor in it was `pattern`.
The state's own checksums show that the files are rebuilt to the byte.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nibble as api
from nibble.checkpoint.adapter import trained_template

VERSIONS = sorted(Path(__file__).with_name("stored").iterdir())
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16}
SETTINGS = {"lora": {"rank": 2}, "max_tokens": 3, "group_size": 4, "evaluation_samples": 4}


def pattern(count, dtype):
    return ((torch.arange(count) % 8 + 1) / 64).to(dtype)


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name, autouse=True)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    for file in Path().rglob("*.header"):
        header = file.read_bytes()
        entries = [entry for name, entry in json.loads(header).items() if name != "__metadata__"]
        content = len(header).to_bytes(8, "little") + header
        for entry in sorted(entries, key=lambda entry: entry["data_offsets"]):
            content += (
                pattern(torch.Size(entry["shape"]).numel(), DTYPES[entry["dtype"]])
                .view(torch.uint8)
                .numpy()
                .tobytes()
            )
        file.with_suffix("").write_bytes(content)


@pytest.mark.parametrize("kind", ["sft", "rl"])
def test_a_stored_run_opens_whole_and_goes_on(kind, capsys):
    def train(steps):
        if kind == "sft":
            return api.sft("base", "chats.jsonl", "sft", steps=steps, lora=SETTINGS["lora"])
        return api.rl("base", "reward.py:length", "chats.jsonl", "rl", steps=steps, **SETTINGS)

    log, file = Path(kind, "metrics.jsonl"), "adapter_model.safetensors"
    lines, adapter = log.read_text(), load_file(f"{kind}/adapter/{file}")
    torch.testing.assert_close(load_file(train(2) / file), adapter, rtol=0, atol=0)
    train(3)
    assert capsys.readouterr().err.count("Resuming after step 2") == 2
    assert log.read_text().startswith(lines)
    assert json.loads(log.read_text().removeprefix(lines))["step"] == 3


def test_a_stored_adapter_starts_a_new_run_and_a_stored_log_is_reported(nibble):
    adapter = api.sft("base", "chats.jsonl", "next", adapter="rl/best", steps=1, lr=1e-12)
    torch.testing.assert_close(
        *(load_file(Path(f, "adapter_model.safetensors")) for f in (adapter, "rl/best"))
    )
    assert "Reward curve" in nibble("report", "rl")


def test_a_stored_run_notices_other_data_unless_its_rows_are_now_read_otherwise(capsys):
    rows = list(map(json.loads, Path("chats.jsonl").read_text().splitlines()))

    def resume(**more):
        Path("chats.jsonl").write_text("".join(json.dumps(row | more) + "\n" for row in rows))
        api.rl("base", "reward.py:length", "chats.jsonl", "rl", steps=3, **SETTINGS)

    with pytest.raises(api.Refusal, match="the data's content was"):
        resume(other=1)
    resume(system="Be brief.")
    assert "cannot tell whether the file has changed" in capsys.readouterr().err


def test_stored_states_that_the_dag_keyed_are_found(nibble):
    saved = json.loads(Path("sft/state/step-00000002/state.json").read_text())["identity"]
    key = hashlib.sha256(json.dumps([saved, 3], sort_keys=True).encode()).hexdigest()[:16]
    shutil.move("sft/state", Path("states", key))
    command = "sft --model=base --data=chats.jsonl --out=next --states=states --steps=3 --set=lora.rank=2"
    assert "Resuming after step 2" in nibble(*command.split())


def test_a_run_of_former_defaults_keeps_them_with_no_setting_given():
    api.rl("base", "reward.py:length", "chats.jsonl", "rl", steps=3)
    record = json.loads(Path("rl/run.json").read_text())
    settings, former = record["settings"], {"groups": 1, "max_length": 4096, "max_step_kl": None}
    assert (settings | former, settings["lora"]["experts"], record["changes"]) == (settings, "each", [])
    assert (settings["keep_copies_together"], settings["max_tokens"]) == (False, 3)
    assert settings["engine"]["replay"] is False


def test_a_run_of_this_release_notices_any_other_data():
    rows = [
        json.loads(line) | {"system": "Be brief."} for line in Path("chats.jsonl").read_text().splitlines()
    ]
    api.sft("base", rows, "new", steps=1)
    with pytest.raises(api.Refusal, match="the data's content was"):
        api.sft("base", [row | {"system": "Be kind."} for row in rows], "new", steps=2)


def test_a_stored_adapter_has_the_template_options_of_its_run():
    record = json.loads(Path("sft/run.json").read_text())
    record["settings"]["template_options"] = {"style": "terse"}
    Path("sft/run.json").write_text(json.dumps(record))
    assert trained_template(Path("sft/adapter")) == {"options": {"style": "terse"}}
    assert trained_template(shutil.copytree("sft/adapter", Path("moved"))) == {
        "options": {"enable_thinking": False}
    }
