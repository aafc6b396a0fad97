import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from sampling.sglang.mock_server import KEY, MockServer
from typer.testing import CliRunner

from nibble.cli import app
from nibble.doctor import machine, room, round_trip
from nibble.doctor.small_model import write_small_model
from nibble.errors import Refusal
from nibble.nvfp4.layers import PackedLayer
from nibble.sampling.sglang import server
from nibble.train.settings import RlSettings


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Returns each check's verdict and detail, on a machine where SGLang is not installed."""
    monkeypatch.delenv("NIBBLE_SGLANG_PYTHON", raising=False)
    monkeypatch.setattr(server, "LOCKED_PYTHON", tmp_path / "absent")

    def run(*arguments):
        fixed = ["doctor", "--json", "--out", tmp_path / "out", "--set", "model.device=cpu"]
        result = CliRunner().invoke(app, list(map(str, [*fixed, *arguments])))
        found = {row["check"]: f"{row['verdict']}: {row['detail']}" for row in json.loads(result.stdout)}
        assert isinstance(result.exception, Refusal) == any(v.startswith("failed") for v in found.values())
        return found

    return run


@pytest.fixture
def mock(glm, monkeypatch):
    monkeypatch.setenv("NIBBLE_SGLANG_KEY", KEY)
    yield (mock := MockServer(glm))
    mock.stop()


def program(folder, name, text):
    (file := folder / name).write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return file


def test_what_was_not_checked_is_not_called_ok(doctor):
    verdicts = {check: found.partition(":")[0] for check, found in doctor().items()}
    assert [verdicts[check] for check in ("versions", "disk", "kernels, torch")] == ["ok"] * 3
    assert [verdicts[check] for check in ("memory", "kernels, te", "round trip")] == ["skipped"] * 3


def test_one_failure_does_not_hide_the_others(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    found = doctor("--model", "glm52", "--set", "model.backend=te")
    assert found["disk"].startswith("failed") and found["memory"].startswith("failed")
    assert found["kernels, te"].startswith("failed: the te back end needs a Blackwell card")
    assert found["kernels, torch"].startswith("ok")


def test_the_disk_needed_follows_from_the_size_of_the_adapter():
    # 75 layers of 256 experts and a shared one, and 3 dense MLPs, each with three pairs of rank 64.
    values = 3 * 64 * (75 * ((6144 + 256 * 2048) + (6144 + 2048)) + 3 * (6144 + 12288))
    assert room.run_bytes("glm52", RlSettings.parse({"lora": {"experts": "shared-outer"}})) == 40 * values


@pytest.mark.parametrize("method", ["output", "input_gradient"])
@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_a_wrong_kernel_fails(doctor, monkeypatch, method, factor):
    right = getattr(PackedLayer, method)
    monkeypatch.setattr(PackedLayer, method, lambda *arguments: factor * right(*arguments))
    assert doctor()["kernels, torch"].startswith("failed: relative error")


def test_too_few_cards_fail():
    assert next(machine.cards(torch.cuda.device_count() + 1)).verdict == "failed"


@pytest.mark.parametrize(("version", "with_sglang", "verdict"), [(570, False, "ok"), (570, True, "failed")])
def test_the_driver_must_suit_both_environments(tmp_path, monkeypatch, version, with_sglang, verdict):
    program(tmp_path, "nvidia-smi", f"echo {version}.86.10")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert [finding.verdict for finding in machine.driver(with_sglang)] == [verdict]


def test_another_sglang_fails_and_its_log_is_kept(doctor, tmp_path):
    python = program(tmp_path, "python", '[ "$1" = -c ] && echo 0.5.23 || { echo "KeyError: lora"; exit 1; }')
    found = doctor("--set", f"sglang.python={python}")
    assert found["SGLang"].startswith("failed: 0.5.23")
    assert found["round trip"].startswith("failed: SGLang ended with status 1, after: KeyError: lora")
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == ["KeyError: lora\n"]


def test_a_round_trip_passes_only_if_the_rollouts_agree(doctor, mock, glm, monkeypatch):
    monkeypatch.setattr(round_trip, "TOKENS", 4)
    found = doctor("--model", glm, "--sampler", mock.url)
    assert found["gap, torch"].startswith("ok: mean log-probability gap 0.0000")
    assert not mock.adapters

    def decode_wrongly(request, meta):
        meta["output_token_logprobs"] = [
            [p - 0.1, token, None] for p, token, _ in meta["output_token_logprobs"]
        ]

    mock.on_sample = decode_wrongly
    found = doctor("--model", glm, "--sampler", mock.url)
    assert found["gap, torch"] == "failed: mean log-probability gap 0.1000; tolerance 0.05"


def test_a_running_server_needs_its_model_named(nibble, mock):
    with pytest.raises(Refusal, match="needs --model"):
        nibble("doctor", "--sampler", mock.url)


def test_the_small_model_passes_inspection(nibble, tmp_path):
    assert "modelopt" in nibble("inspect", write_small_model(tmp_path, "cpu"))
