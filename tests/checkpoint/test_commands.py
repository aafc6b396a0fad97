import json

import pytest
import torch
from typer.testing import CliRunner

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import save_adapter
from nibble.cli import app
from nibble.errors import Refusal


def nibble(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_quantize_inspect_and_dequantize(glm, tmp_path, tensors_of):
    assert "relative error" in nibble(
        "quantize", glm, tmp_path / "packed", "--format", "compressed-tensors", "--rounding=nearest"
    )
    summary = json.loads(nibble("inspect", tmp_path / "packed", "--json"))
    parameters = sum(tensor.numel() for tensor in tensors_of(glm).values())
    size = sum(tensor.nbytes for tensor in tensors_of(tmp_path / "packed").values())
    assert (summary["layout"], summary["parameters"]) == ("compressed-tensors", parameters)
    assert summary["packed_parameters"] == 4 * 3 * 48 * 64
    assert summary["bits_per_weight"] == pytest.approx(8 * size / parameters)
    assert "Nothing wrong." in nibble("inspect", tmp_path / "packed")
    nibble("dequantize", tmp_path / "packed", tmp_path / "plain")
    assert json.loads(nibble("inspect", tmp_path / "plain", "--json"))["layout"] == "unquantized"


def test_inspect_lists_every_problem_and_fails(glm, make_folder, tensors_of):
    tensors = tensors_of(glm) | {"model.norm.weight": torch.full((64,), torch.nan)}
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    folder = make_folder(tensors, n_routed_experts=4, num_hidden_layers=3)
    result = CliRunner().invoke(app, ["inspect", str(folder), "--json"])
    assert isinstance(result.exception, Refusal)
    culprits = [problem.split()[0] for problem in json.loads(result.stdout)["problems"]]
    assert culprits == ["model.layers.1.mlp.experts.2.up_proj.weight", "model.layers.2", "model.norm.weight"]


def test_inspect_warns_where_the_config_and_the_tensors_disagree(packed_glm, make_folder, tensors_of):
    declared = Checkpoint.open(packed_glm).config["quantization_config"]
    declared["ignore"].append("model.layers.0.mlp*")
    tensors = tensors_of(packed_glm) | {"model.extra.weight": torch.ones(2, 16)}
    output = nibble("inspect", make_folder(tensors, quantization_config=declared))
    assert "model.layers.0.mlp.down_proj and 2 more: quantized, but declared unquantized" in output
    assert "model.extra: unquantized, but not on the config's list" in output


def test_export_writes_an_adapter_or_says_what_a_merge_kept(packed_glm, make_adapter, tmp_path):
    save_adapter(tmp_path / "trained", make_adapter("shared"))
    export = ("export", "--model", packed_glm, "--adapter", tmp_path / "trained", "--out")
    nibble(*export, tmp_path / "peft")
    assert (tmp_path / "peft/adapter_model.safetensors").exists()
    output = nibble(*export, tmp_path / "merged", "--merge", "nvfp4", "--rounding", "nearest")
    report = json.loads((tmp_path / "merged/quantization_report.json").read_text())
    assert f"{report['update_kept']:.1%} of the update survived" in output
    with pytest.raises(Refusal, match="give one of them"):
        nibble(*export, tmp_path / "both", "--merge", "bf16", "--for", "sglang")


def test_a_bf16_merge_raises_an_alarm_only_if_the_update_is_lost(glm, packed_glm, make_adapter, tmp_path):
    save_adapter(tmp_path / "small", make_adapter(size=0.006))
    save_adapter(tmp_path / "lost", make_adapter(size=0.0002))

    def merge(model, name, *flags):
        out = tmp_path / f"merged-{name}{len(flags)}"
        arguments = [
            "export",
            "--model",
            model,
            "--adapter",
            tmp_path / name,
            "--out",
            out,
            "--merge",
            "bf16",
            *flags,
        ]
        said = CliRunner().invoke(app, list(map(str, arguments))).stderr
        return "warning" in said, json.loads((out / "quantization_report.json").read_text())

    warned, report = merge(packed_glm, "small")
    assert not warned and report["update_noise"] > 0.5 and report["update_kept"] > 0.95
    warned, report = merge(glm, "lost", "--rounding=nearest")
    assert warned and report["update_kept"] < 0.5
