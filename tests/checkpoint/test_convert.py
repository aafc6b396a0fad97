import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers import AutoModelForCausalLM, GraniteMoeConfig, GraniteMoeForCausalLM

from nibble.checkpoint import Checkpoint, packs, rewrite, writer
from nibble.checkpoint.convert import dequantize_checkpoint, quantize_checkpoint
from nibble.checkpoint.inspection import describe
from nibble.errors import Refusal
from nibble.nvfp4 import Packed, dequantize, quantize

EXPERT = "model.layers.1.mlp.experts.3"


def torchao(weight, *fused):
    amax = max(tensor.abs().max() for tensor in (weight, *fused))
    return NVFP4Tensor.to_nvfp4(weight.float(), per_tensor_scale=per_tensor_amax_to_scale(amax))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "quantized_from.json"}


def packed_names(folder):
    checkpoint = Checkpoint.open(folder)
    return {name for name in checkpoint.names if checkpoint.is_packed(name)}


@pytest.mark.parametrize(
    ("module", "experts", "everything"),
    [
        ("model.layers.3.mlp.experts.7.down_proj", True, True),
        ("model.layers.3.mlp.shared_experts.gate_proj", False, True),
        ("model.layers.3.self_attn.kv_b_proj", False, True),
        ("model.layers.3.self_attn.indexer.wq_b", False, False),
        ("model.layers.3.mlp.gate", False, False),
        ("model.embed_tokens", False, False),
        ("lm_head", False, False),
    ],
)
def test_which_weights_are_packed(module, experts, everything):
    assert packs(f"{module}.weight", (8, 32), "experts") == experts
    assert packs(f"{module}.weight", (8, 32), "all") == everything
    assert not packs(f"{module}.weight", (8, 24), "all")


def test_a_moe_packs_its_routed_experts_and_keeps_the_rest(glm, tmp_path, tensors_of):
    before = contents(glm)
    quantize_checkpoint(glm, tmp_path / "out")
    source, result = tensors_of(glm), tensors_of(tmp_path / "out")
    assert packed_names(tmp_path / "out") == {name for name in source if ".experts." in name}
    assert all(torch.equal(result[name], source[name]) for name in source if ".experts." not in name)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert contents(tmp_path / "out")[name] == before[name]
    assert describe(Checkpoint.open(tmp_path / "out"))["warnings"] == []
    assert contents(glm) == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_bands_give_torchaos_bytes_with_fused_layers_under_one_scale(
    make_folder, tmp_path, tensors_of, monkeypatch, dtype
):
    monkeypatch.setattr(rewrite, "CPU_BAND", 100)
    monkeypatch.setattr(rewrite, "GPU_BAND", 100)
    torch.manual_seed(0)
    groups = [
        ["gate_proj", "up_proj"],
        ["q_proj", "k_proj", "v_proj"],
        ["q_a_proj", "kv_a_proj_with_mqa"],
        ["o"],
    ]
    source = {
        f"a.{x}.weight": (10**n * torch.randn(10, 32)).to(dtype) for g in groups for n, x in enumerate(g)
    }
    quantize_checkpoint(make_folder(source), tmp_path / "out")
    result = tensors_of(tmp_path / "out")
    for names in ([f"a.{leaf}.weight" for leaf in group] for group in groups):
        for name in names:
            expected = torchao(source[name], *(source[other] for other in names))
            assert torch.equal(result[name], expected.qdata)
            assert torch.equal(result[f"{name}_scale"].float(), expected.scale.float())
            assert torch.equal(result[f"{name}_scale_2"], expected.per_tensor_scale)


def test_the_report_gives_the_errors_of_what_was_written(glm, packed_glm, tensors_of):
    source, checkpoint = tensors_of(glm), Checkpoint.open(packed_glm)
    report = json.loads((packed_glm / "quantization_report.json").read_text())

    def error(prefix):
        names = [name for name in packed_names(packed_glm) if name.startswith(prefix)]
        exact = torch.cat([source[name].flatten().float() for name in names])
        written = torch.cat([dequantize(checkpoint.read(name), torch.float32).flatten() for name in names])
        return pytest.approx(float((written - exact).norm() / exact.norm()), rel=1e-4)

    assert report["relative_error"] == error("")
    assert report["layers"]["1"]["relative_error"] == error("model.layers.1.")
    assert report["modules"][f"{EXPERT}.up_proj"]["relative_error"] == error(f"{EXPERT}.up_proj")


def test_an_fp8_source_keeps_its_activation_scales_and_its_list(make_folder, tmp_path, tensors_of):
    values = torch.linspace(-400, 400, 64).view(2, 32).to(torch.float8_e4m3fn)
    source = {
        "a.weight": values,
        "a.weight_scale_inv": torch.tensor([[0.5]]),
        "a.input_scale": torch.tensor(3.0),
    }
    declared = {"quant_method": "fp8", "modules_to_not_convert": ["b"]}
    folder = make_folder(source | {"b.weight": torch.ones(2, 32)}, quantization_config=declared)
    quantize_checkpoint(folder, tmp_path / "out")
    result = tensors_of(tmp_path / "out")
    assert set(result) == {"a.weight", "a.weight_scale", "a.weight_scale_2", "a.input_scale", "b.weight"}
    assert torch.equal(result["a.weight"], torchao(0.5 * values.float()).qdata)
    assert result["a.input_scale"] == 3.0
    declared = Checkpoint.open(tmp_path / "out").config["quantization_config"]
    assert (declared["quant_algo"], declared["ignore"]) == ("W4A16_NVFP4", ["b", "lm_head"])


def test_the_multi_token_prediction_layer_stays_unpacked(make_folder, tmp_path):
    names = [f"model.layers.{layer}.mlp.experts.0.down_proj.weight" for layer in (0, 1)]
    quantize_checkpoint(
        make_folder(dict.fromkeys(names, torch.ones(2, 16)), num_hidden_layers=1), tmp_path / "out"
    )
    assert packed_names(tmp_path / "out") == {names[0]}
    assert "model.layers.1.*" in Checkpoint.open(tmp_path / "out").config["quantization_config"]["ignore"]


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_weights_at_the_edges_of_the_format_come_back(make_folder, tmp_path, tensors_of, layout):
    sizes = {"zero": 0.0, "tiny": 1e-30, "huge": -torch.finfo(torch.bfloat16).max}
    source = {f"{name}.weight": torch.full((2, 16), size).bfloat16() for name, size in sizes.items()}
    report = quantize_checkpoint(make_folder(source), tmp_path / "packed", layout)
    dequantize_checkpoint(tmp_path / "packed", tmp_path / "plain")
    torch.testing.assert_close(tensors_of(tmp_path / "plain"), source, rtol=0, atol=0)
    assert math.isfinite(report["relative_error"])


def test_transformers_loads_the_shards_of_a_dequantized_model(
    glm, packed_glm, tmp_path, tensors_of, monkeypatch
):
    monkeypatch.setattr(writer, "SHARD_BYTES", 80_000)
    dequantize_checkpoint(packed_glm, tmp_path / "plain")
    model, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", output_loading_info=True)
    source = tensors_of(glm)
    assert len(list((tmp_path / "plain").glob("*.safetensors"))) > 1
    assert not any(loading.values())
    assert set(tensors_of(tmp_path / "plain")) == set(source)
    expected = torchao(source[f"{EXPERT}.down_proj.weight"]).dequantize(torch.bfloat16)
    assert torch.equal(model.model.layers[1].mlp.experts.down_proj[3], expected)


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_granite_whose_experts_exist_only_as_stacks_makes_the_round_trip(tmp_path, tensors_of, layout):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = GraniteMoeConfig(vocab_size=32, num_local_experts=3, **sizes)
    GraniteMoeForCausalLM(config).save_pretrained(tmp_path / "source")
    quantize_checkpoint(tmp_path / "source", tmp_path / "packed", layout)
    dequantize_checkpoint(tmp_path / "packed", tmp_path / "plain")
    source, result = tensors_of(tmp_path / "source"), tensors_of(tmp_path / "plain")
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    assert set(result) == set(source)
    expected = torch.stack([torchao(expert).dequantize(torch.bfloat16) for expert in source[name]])
    torch.testing.assert_close(result[name], expected)
    assert describe(Checkpoint.open(tmp_path / "packed"))["warnings"] == []


def test_granites_packed_stacks_are_read_and_a_copy_has_its_experts_apart(make_folder, tensors_of, tmp_path):
    stack, values = "model.layers.0.block_sparse_moe.output_linear", torch.randn(2, 16, 16)
    packed = Packed.stack([quantize(expert) for expert in values])
    scales = packed.block_scales.view(torch.float8_e4m3fn)
    tensors = {"weight": packed.codes, "weight_scale": scales, "weight_scale_2": packed.tensor_scale}
    config = {"model_type": "granitemoe", "num_local_experts": 2}
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    old = make_folder({f"{stack}.{role}": tensor for role, tensor in tensors.items()}, **config)
    assert "quantized in a stack, which servers misread" in describe(Checkpoint.open(old))["warnings"][0]
    quantize_checkpoint(old, new := tmp_path / "new")
    assert tensors_of(new)["model.layers.0.block_sparse_moe.experts.1.down_proj.weight"].equal(
        packed.codes[1]
    )
    dequantize_checkpoint(new, tmp_path / "plain")
    torch.testing.assert_close(tensors_of(tmp_path / "plain"), {f"{stack}.weight": dequantize(packed)})


@pytest.fixture
def interrupted(glm_copy, tmp_path, monkeypatch):
    """Stops a quantization at its tenth weight, and then lists the weights that later runs pack."""
    packed, real = [], rewrite.Rewrite.shared_amax

    def shared_amax(plan, name):
        packed.append(name)
        if len(packed) == 10:
            raise KeyboardInterrupt
        return real(plan, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rewrite.Rewrite, "shared_amax", shared_amax)
        quantize_checkpoint(glm_copy, tmp_path / "out", pack="all")
    later = []
    monkeypatch.setattr(
        rewrite.Rewrite, "shared_amax", lambda plan, name: later.append(name) or real(plan, name)
    )
    return later


def test_an_interrupted_run_looks_unfinished_and_resumes_to_the_same_bytes(
    packed_glm, glm_copy, interrupted, tmp_path
):
    draft = tmp_path / "out.partial"
    assert not (tmp_path / "out").exists()
    assert sorted(contents(draft)) == ["journal.jsonl", "model.safetensors.part"]
    with (draft / "journal.jsonl").open("a") as journal:
        journal.write('{"a line that was cut o')
    quantize_checkpoint(glm_copy, tmp_path / "out", pack="all")
    assert len(interrupted) == len(packed_names(packed_glm)) - 9
    assert contents(tmp_path / "out") == contents(packed_glm)
    assert not draft.exists()


def test_a_changed_source_is_not_resumed(packed_glm, glm_copy, interrupted, tmp_path):
    next(glm_copy.glob("*.safetensors")).touch()
    quantize_checkpoint(glm_copy, tmp_path / "out", pack="all")
    assert len(interrupted) == len(packed_names(packed_glm))


def test_other_options_are_not_resumed(glm, glm_copy, interrupted, tmp_path):
    quantize_checkpoint(glm_copy, tmp_path / "out", "compressed-tensors")
    quantize_checkpoint(glm, tmp_path / "fresh", "compressed-tensors")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_too_little_disk_is_refused_and_loses_no_progress(glm_copy, interrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=-(10**6)))
    for name in ("out", "new"):
        with pytest.raises(Refusal, match=f"too little disk for .*{name}"):
            quantize_checkpoint(glm_copy, tmp_path / name, pack="all")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "out.partial"]
    assert not interrupted


def test_two_runs_cannot_write_one_folder(glm, tmp_path):
    with writer.drafting(tmp_path / "out", [], ""), pytest.raises(Refusal, match="another process"):
        quantize_checkpoint(glm, tmp_path / "out")


def test_a_nan_weight_is_named_and_leaves_nothing(make_folder, tmp_path):
    folder = make_folder({"a.weight": torch.ones(2, 16), "b.weight": torch.full((2, 16), torch.nan)})
    with pytest.raises(Refusal, match=r"b\.weight in .* NaN"):
        quantize_checkpoint(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def test_nothing_is_overwritten(glm_copy, tmp_path):
    for name in ("full", "other.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes").write_text("mine")
    (tmp_path / "link").symlink_to(glm_copy)
    causes = {"copy": "source", "link/inside": "source", "full": "already exists", "other": "in the way"}
    for target, cause in causes.items():
        with pytest.raises(Refusal, match=cause):
            quantize_checkpoint(glm_copy, tmp_path / target)
    assert contents(tmp_path / "full") == contents(tmp_path / "other.partial") == {"notes": b"mine"}


def test_a_width_that_16_does_not_divide_stops_experts_and_is_passed_over_by_all(make_folder, tmp_path):
    tensors = {f"{EXPERT}.down_proj.weight": torch.ones(32, 24), "a.weight": torch.ones(2, 16)}
    with pytest.raises(Refusal, match=r"down_proj\.weight has width 24"):
        quantize_checkpoint(folder := make_folder(tensors), tmp_path / "out")
    quantize_checkpoint(folder, tmp_path / "out", pack="all")
    assert packed_names(tmp_path / "out") == {"a.weight"}


def test_a_dense_model_has_no_experts_to_pack(make_folder, tmp_path):
    with pytest.raises(Refusal, match="no routed experts"):
        quantize_checkpoint(make_folder({"a.weight": torch.ones(2, 16)}), tmp_path / "out", pack="experts")


def test_a_file_put_into_the_unfinished_folder_is_not_cleared(glm_copy, interrupted, tmp_path):
    (note := tmp_path / "out.partial/note.txt").write_text("mine")
    with pytest.raises(Refusal, match=r"did not write .*note\.txt"):
        quantize_checkpoint(glm_copy, tmp_path / "out", pack="all")
    assert note.read_text() == "mine"
