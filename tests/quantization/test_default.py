"""The rounding that `quantize` and a merge choose by themselves."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import nibble as api
from nibble.checkpoint.names import is_linear, is_routed, layer_of
from nibble.errors import Refusal
from nibble.memory.setup import SHAPES
from nibble.model.families import read_architecture
from nibble.quantization import calibration, costs, writing

RECORDS = Path(__file__).parents[2] / "results/reference"
SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536} | {
    **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "rms_norm_eps": 1e-5},
    "max_position_embeddings": 8192,
}
GRANITE = (
    SMOLLM2
    | {"model_type": "granitemoe", "hidden_size": 1024, "intermediate_size": 512}
    | {
        **{"num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8},
        **{"num_local_experts": 32, "num_experts_per_tok": 8},
    }
)


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(costs, "default_tokens", lambda _: 1024)


def test_a_small_model_is_calibrated_and_its_packed_copy_only_copied(glm, nibble, report_of, tmp_path):
    said = nibble("quantize", glm, tmp_path / "out")
    assert "The rounding is calibrated, since it loses least" in said and "take under a minute" in said
    report = report_of(tmp_path / "out")
    assert (report["rounding"], report["kl"] < report["nearest"]["kl"]) == ("calibrated", True)
    assert "copied as they are" in nibble("quantize", tmp_path / "out", tmp_path / "again")


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def of_another_family(folder, patch):
    config = folder / "config.json"
    config.write_text(config.read_text().replace("glm_moe_dsa", "unheard_of"))


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        (of_another_family, "'unheard_of' is not supported"),
        (lambda folder, _: (folder / "tokenizer.json").unlink(), "no usable tokenizer"),
        (lambda _, patch: patch(costs, "rates_here", lambda: costs.Rates(0.1, 0, 0)), "take about 5.5 hours"),
        (lambda _, patch: patch(writing, "memory_bytes", lambda: 1000), "give --calibration a file"),
        (lambda _, patch: patch(costs, "memory_bytes", lambda: 1000), "to calibrate one layer takes"),
        (lambda _, patch: patch(calibration, "_round_group", out_of_memory), "ran out of memory"),
    ],
)
def test_search_stands_in_where_calibration_cannot_run_or_is_slow(
    glm, report_of, tmp_path, monkeypatch, capsys, obstacle, cause
):
    obstacle(source := shutil.copytree(glm, tmp_path / "source"), monkeypatch.setattr)
    chosen = api.quantize(source, tmp_path / "chosen")
    said = next(line for line in capsys.readouterr().err.splitlines() if "The rounding is search" in line)
    assert cause in said and said.endswith("It should take under a minute.")
    assert report_of(chosen)["rounding"] == "search" and cause in report_of(chosen)["chosen_because"]
    asked = api.quantize(source, tmp_path / "asked", rounding="search")
    assert len({(folder / "model.safetensors").read_bytes() for folder in (chosen, asked)}) == 1


def test_a_calibration_that_was_asked_for_is_never_replaced(glm, tmp_path):
    (tmp_path / "short.txt").write_text("A few words.")
    with pytest.raises(Refusal, match="calibration needs at least"):
        api.quantize(glm, tmp_path / "out", calibration=tmp_path / "short.txt")


@pytest.mark.parametrize(("rows", "file"), [(60, "chats.jsonl"), (2, None)])
def test_a_merge_calibrates_on_its_runs_data_if_there_is_enough(
    packed_glm, prose, report_of, tmp_path, monkeypatch, rows, file
):
    monkeypatch.chdir(tmp_path)
    text = prose.read_text()
    chats = [{"prompt": text[40 * n : 40 * n + 30], "completion": "yes"} for n in range(rows)]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    adapter = api.sft(packed_glm, "chats.jsonl", "run", steps=1, batch_size=2, lora={"rank": 2}).resolve()
    monkeypatch.chdir(packed_glm)
    merged = api.export(adapter=adapter, out=tmp_path / "merged", merge="nvfp4")
    assert report_of(merged)["calibration"]["file"] == file


def estimate(config, rates, writes):
    architecture = read_architecture(config)
    rounded = sum(
        math.prod(weight.shape) * (weight.experts or 1)
        for name, weight in architecture.weights.items()
        if layer_of(name) is not None and is_linear(name, weight.shape)
        if is_routed(name) or not architecture.experts
    )
    return costs.calibration_seconds(architecture, rounded, tokens_of(architecture), writes, rates)


tokens_of = costs.default_tokens


@pytest.mark.parametrize(("config", "name"), [(SMOLLM2, "smollm2"), (GRANITE, "granite")])
def test_the_estimate_for_a_cpu_is_near_the_records(config, name):
    recorded = json.loads((RECORDS / f"bench/rounding-{name}.json").read_text())["methods"]["calibrated"]
    assert estimate(config, costs.ONE_THREAD, True) == pytest.approx(recorded["cpu_seconds"], rel=0.25)


def test_the_estimates_for_a_gpu_are_near_the_records():
    for recorded in json.loads((RECORDS / "gpu/calibration.json").read_text())["shapes"]:
        config = json.loads((SHAPES / recorded["shape"] / "config.json").read_text())
        assert estimate(config, costs.H100, False) == pytest.approx(recorded["projected_seconds"], rel=0.25)
        run = recorded["runs"][0]
        architecture = read_architecture(config)
        heard = {name for name in architecture.weights if is_routed(name) and "up_proj" not in name}
        nbytes = costs.calibration_bytes(architecture, heard, run["tokens"], 2, 1 << 30)
        assert nbytes / 1e9 == pytest.approx(run["card_peak_gb"], rel=0.25)
