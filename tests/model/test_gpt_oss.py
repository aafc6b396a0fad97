"""gpt-oss in each form that it is published in, against transformers' own reading of that form."""

import json
import re
import shutil

import pytest
import real_templates as real
import torch
from in_transformers import check_against_transformers, config_of, every_projection, in_transformers
from learning_a_tool import learns_and_plays
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import adapted, logits_of, random_tokens, relative_error, results_of
from transformers import AutoModelForCausalLM, Mxfp4Config

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import load_adapter, save_adapter
from nibble.checkpoint.convert import dequantize_checkpoint, quantize_checkpoint
from nibble.checkpoint.export import export_adapter, merge_adapter
from nibble.checkpoint.inspection import describe
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.model.load import load_model
from nibble.model.lora.adapters import extract_adapter
from nibble.model.lora.others import read_loras
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.nvfp4 import dequantize, quantize

CPU, IN_FP32 = ModelSettings(device="cpu"), LoraSettings(dtype="fp32")
EXPERTS, TOKENS = "model.layers.1.mlp.experts", random_tokens(2, 12)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def stacks_of(tensors):
    return [name for name in tensors if name.endswith("_proj")]


def write(folder, tensors, config):
    folder.mkdir()
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def released(tiny, tmp_path_factory):
    """In MXFP4, as OpenAI stores it."""
    torch.manual_seed(0)
    tensors = tensors_of(tiny("gpt_oss"))
    for name in stacks_of(tensors):
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(106, 124, (experts, rows, columns // 32), dtype=torch.uint8)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    stated = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    return write(tmp_path_factory.mktemp("mxfp4") / "model", tensors, config_of(tiny("gpt_oss")) | stated)


@pytest.fixture(scope="module")
def unpacked(released, tmp_path_factory):
    """By transformers."""
    model = AutoModelForCausalLM.from_pretrained(released, quantization_config=Mxfp4Config(dequantize=True))
    config = {key: value for key, value in config_of(released).items() if key != "quantization_config"}
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    return write(tmp_path_factory.mktemp("unpacked") / "model", tensors, config)


def test_over_mxfp4_logits_gradients_and_samples_match_transformers(released, unpacked):
    model = adapted(released, targets=every_projection(released))
    assert not any(re.search(r"experts.*weight", name) for name in model.held)
    check_against_transformers(unpacked, results_of(model))
    summary = describe(Checkpoint.open(released))
    assert (summary["layout"], summary["problems"], summary["warnings"]) == ("mxfp4", [], [])


@pytest.mark.parametrize("layout", [None, "modelopt", "compressed-tensors"])
def test_dequantizing_gives_transformers_tensors_also_by_way_of_nvfp4(released, unpacked, tmp_path, layout):
    if layout:
        quantize_checkpoint(released, released := tmp_path / "nvfp4", layout)
        [warning] = describe(Checkpoint.open(released))["warnings"]
        assert "only in MXFP4 or bf16" in warning
    dequantize_checkpoint(released, tmp_path / "plain")
    torch.testing.assert_close(tensors_of(tmp_path / "plain"), tensors_of(unpacked), atol=0, rtol=0)


def test_modelopts_stacks_are_transposed_with_their_scales(tiny, tmp_path):
    tensors, expected = tensors_of(tiny("gpt_oss")), tensors_of(tiny("gpt_oss"))
    for name in stacks_of(tensors):
        packed = quantize(tensors[name].mT.contiguous(), float(tensors[name].abs().max()))
        tensors[name], expected[name] = packed.codes.mT, dequantize(packed, torch.bfloat16).mT
        tensors[f"{name}_weight_scale"] = packed.block_scales.mT.view(torch.float8_e4m3fn)
        tensors[f"{name}_weight_scale_2"], tensors[f"{name}_input_scale"] = (
            packed.tensor_scale[0],
            torch.ones(()),
        )
    stated = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    folder = write(tmp_path / "nvfp4", tensors, config_of(tiny("gpt_oss")) | stated)
    dequantize_checkpoint(folder, tmp_path / "plain")
    torch.testing.assert_close(tensors_of(tmp_path / "plain"), expected, atol=0, rtol=0)
    checkpoint, stack = Checkpoint.open(folder), expected[f"{EXPERTS}.gate_up_proj"]
    part = checkpoint.read(f"{EXPERTS}.3.up_proj.weight", slice(8, 24), slice(16, 48))
    assert dequantize(part, torch.bfloat16).equal(stack[3, 16:48, 17:49:2].T)


@pytest.mark.slow
def test_what_modelopt_itself_exports_is_within_nvfp4s_error_of_its_source(tiny, tmp_path):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(tiny("gpt_oss"), experts_implementation="eager")
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path / "nvfp4")
    checkpoint = Checkpoint.open(tmp_path / "nvfp4")
    assert checkpoint.is_packed(f"{EXPERTS}.0.up_proj.weight") and describe(checkpoint)["problems"] == []
    dequantize_checkpoint(tmp_path / "nvfp4", tmp_path / "plain")
    found, source = tensors_of(tmp_path / "plain"), tensors_of(tiny("gpt_oss"))
    assert found.keys() == source.keys()
    assert max(relative_error(found[name].float(), source[name].float()) for name in source) < 0.12


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("gate_up_proj_scales", None, "gate_up_proj_scales is missing"),
        ("gate_up_proj_blocks", None, "gate_up_proj_blocks is missing"),
        ("gate_up_proj_scales", (8, 64, 4), r"gate_up_proj_scales .* expected U8 \[32, 2\]"),
        ("gate_up_proj_scales", (7, 64, 2), "each of 8 experts"),
        ("down_proj_blocks", (8, 64, 16), "MXFP4 codes"),
        ("gate_up_proj_bias", (8, 63), "gate and up of each"),
        ("down_proj_bias", None, r"lacks .*down_proj\.bias"),
        ("down_proj_scales_2", (8,), "no part of a stack"),
        ("0.up_proj.bias", (32,), "stored twice"),
    ],
)
def test_a_stack_that_does_not_add_up_is_refused(released, tmp_path, name, shape, cause):
    tensors = tensors_of(released)
    tensors.pop(name := f"{EXPERTS}.{name}", None)
    tensors |= {name: torch.ones(shape, dtype=torch.uint8)} if shape else {}
    with pytest.raises(Refusal, match=cause):
        load_model(write(tmp_path / "model", tensors, config_of(released)), settings=CPU)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"swiglu_limit": 0}, "positive numbers"),
        ({"experts_per_token": 2}, "experts_per_token=2"),
        ({"sliding_window": None}, "'sliding_attention' in layer_types"),
    ],
)
def test_a_config_that_is_not_followed_is_refused(released, change, cause):
    with pytest.raises(Refusal, match=cause):
        read_architecture(config_of(released) | change)


def test_an_adapter_goes_to_peft_and_into_a_merge_with_its_rows_interleaved(released, unpacked, tmp_path):
    model = adapted(released, targets=("up_proj", "down_proj", "q_proj"))
    expected = logits_of(model, TOKENS.tolist())
    save_adapter(tmp_path / "own", adapter := extract_adapter(model, "base"))
    torch.testing.assert_close(load_adapter(tmp_path / "own").factors, adapter.factors, atol=0, rtol=0)
    merge_adapter(released, tmp_path / "own", tmp_path / "merged", "fp32")
    export_adapter(released, tmp_path / "own", tmp_path / "peft")
    script = {}
    exec((tmp_path / "peft/README.md").read_text().split("```")[1].removeprefix("python"), script)
    in_peft = PeftModel.from_pretrained(in_transformers(unpacked), tmp_path / "own")
    for other in (in_peft, in_transformers(tmp_path / "merged"), script["model"].float()):
        torch.testing.assert_close(other(TOKENS).logits, expected, atol=5e-5, rtol=0)


def test_an_adapter_that_peft_made_gives_pefts_logits(released, unpacked, tmp_path):
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(r=4, target_modules=["v_proj"], target_parameters=stacks, init_lora_weights=False)
    (tuned := get_peft_model(in_transformers(unpacked), config)).save_pretrained(tmp_path / "foreign")
    export_adapter(released, tmp_path / "foreign", tmp_path / "exported")
    for folder in ("foreign", "exported"):
        model = load_model(released, tmp_path / folder, CPU, IN_FP32)
        torch.testing.assert_close(logits_of(model, TOKENS.tolist()), tuned(TOKENS).logits, atol=5e-5, rtol=0)
        up = f"{EXPERTS}.up_proj"
        assert read_loras(model, tmp_path / folder)[up].b.equal(model.projections[up].lora.b)


@pytest.mark.slow
def test_over_mxfp4_it_learns_to_call_a_tool_in_harmony_and_then_plays_episodes_with_it(released, tmp_path):
    base = real.write_model(shutil.copytree(released, tmp_path / "base"), "gptoss")
    (base / "config.json").write_text(json.dumps(config_of(base) | {"max_position_embeddings": 2048}))
    piers, episodes = learns_and_plays(base, tmp_path, 50, ["all-linear", "lm_head"], max_tokens=80)
    assert len(piers) >= 2 and set(piers) == {"A"}
    assert "Nine." in episodes
