"""Both layouts against the libraries that define them."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.entrypoints.convert import convert_checkpoint
from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, LlamaConfig, LlamaForCausalLM

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.convert import dequantize_checkpoint, quantize_checkpoint
from nibble.checkpoint.inspection import describe
from nibble.checkpoint.layouts import Declaration
from nibble.errors import Refusal
from nibble.nvfp4 import dequantize

SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])
# compressed-tensors rounds the scale to bf16 and then the product; nibble rounds once.
TWO_BF16_ROUNDINGS = {"rtol": 2**-7, "atol": 0}


def decompress(tensors, module):
    roles = ("weight_packed", "weight_scale", "weight_global_scale")
    return NVFP4PackedCompressor.decompress({r: tensors[f"{module}.{r}"] for r in roles}, SCHEME)["weight"]


def packed_modules(checkpoint):
    modules = [name.removesuffix(".weight") for name in checkpoint.names if checkpoint.is_packed(name)]
    assert modules
    return modules


def assert_modelopt_reads_the_same(folder, tensors):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    checkpoint = Checkpoint.open(folder)
    for module in packed_modules(checkpoint):
        ours = dequantize(checkpoint.read(f"{module}.weight"), torch.float32)
        theirs = NVFP4QTensor(ours.shape, torch.float32, tensors[f"{module}.weight"]).dequantize(
            scale=tensors[f"{module}.weight_scale"],
            double_scale=tensors[f"{module}.weight_scale_2"],
            block_sizes={-1: 16},
        )
        assert torch.equal(ours, theirs)


@pytest.fixture(scope="module")
def from_modelopt(glm, tmp_path_factory):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, folder = AutoModelForCausalLM.from_pretrained(glm), tmp_path_factory.mktemp("modelopt")
    mtq.quantize(model, mtq.NVFP4_EXPERTS_ONLY_CFG, lambda model: model(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    return folder


def test_what_modelopt_exports_reads_to_its_values(from_modelopt, glm, tensors_of):
    assert_modelopt_reads_the_same(from_modelopt, tensors_of(from_modelopt))
    checkpoint = Checkpoint.open(from_modelopt)
    assert set(checkpoint.names) == set(tensors_of(glm))
    summary = describe(checkpoint)
    assert (summary["layout"], summary["problems"], summary["warnings"]) == ("modelopt", [], [])


def test_modelopt_reads_what_nibble_writes(packed_glm, tensors_of):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    assert_modelopt_reads_the_same(packed_glm, tensors_of(packed_glm))
    theirs = convert_hf_quant_config_format(json.loads((packed_glm / "hf_quant_config.json").read_text()))
    ours = Checkpoint.open(packed_glm).config["quantization_config"]
    assert ours["quant_algo"] == "W4A16_NVFP4"
    assert ours | {"producer": {"name": "nibble"}} == theirs


def test_a_change_of_layout_keeps_bytes_and_activation_scales(from_modelopt, tmp_path, tensors_of):
    report = quantize_checkpoint(from_modelopt, tmp_path / "other", "compressed-tensors")
    before, after = tensors_of(from_modelopt), tensors_of(tmp_path / "other")
    checkpoint = Checkpoint.open(tmp_path / "other")
    assert report["modules"] == {}
    assert packed_modules(checkpoint) == packed_modules(Checkpoint.open(from_modelopt))
    for module in packed_modules(checkpoint):
        assert torch.equal(after[f"{module}.weight_packed"], before[f"{module}.weight"])
        assert after[f"{module}.input_global_scale"] == 1 / before[f"{module}.input_scale"]
        assert after[f"{module}.weight_global_scale"] == 1 / before[f"{module}.weight_scale_2"]
    group = QuantizationConfig(**checkpoint.config["quantization_config"]).config_groups["group_0"]
    assert group.input_activations.num_bits == 4


def test_what_compressed_tensors_writes_reads_to_its_values(tmp_path, tensors_of):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).bfloat16().requires_grad_(False)
    ignore = ["lm_head", "re:.*o_proj$"]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": SCHEME}, ignore=ignore))
    for module in (m for m in model.modules() if hasattr(m, "weight_global_scale")):
        low, high = module.weight.unflatten(1, (-1, 16)).aminmax(dim=-1)
        module.weight_global_scale.data = generate_gparam(low.min(), high.max())
        module.weight_scale.data = calculate_qparams(low, high, SCHEME.weights, module.weight_global_scale)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    checkpoint, tensors = Checkpoint.open(tmp_path), tensors_of(tmp_path)
    assert len(packed_modules(checkpoint)) == 6
    for module in packed_modules(checkpoint):
        ours = dequantize(checkpoint.read(f"{module}.weight"))
        torch.testing.assert_close(ours, decompress(tensors, module), **TWO_BF16_ROUNDINGS)
    assert not any("list of unquantized" in warning for warning in describe(checkpoint)["warnings"])


@pytest.mark.parametrize("pack", ["experts", "all"])
def test_compressed_tensors_reads_what_nibble_writes(glm, tmp_path, tensors_of, pack):
    quantize_checkpoint(glm, tmp_path / "packed", "compressed-tensors", pack)
    checkpoint, tensors = Checkpoint.open(tmp_path / "packed"), tensors_of(tmp_path / "packed")
    for module in packed_modules(checkpoint):
        ours = dequantize(checkpoint.read(f"{module}.weight"))
        torch.testing.assert_close(ours, decompress(tensors, module), **TWO_BF16_ROUNDINGS)

    dequantize_checkpoint(tmp_path / "packed", tmp_path / "plain")
    unpacking = CompressedTensorsConfig(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", quantization_config=unpacking)
    for name, ours in AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict().items():
        if ".experts." not in name:  # transformers 5.27 leaves out the tensor scale when it fuses experts.
            torch.testing.assert_close(ours, theirs.state_dict()[name], **TWO_BF16_ROUNDINGS, msg=name)


@pytest.mark.parametrize("fuse", [True, False])
def test_experts_that_compressed_tensors_stacks_keep_their_own_scales(
    glm, tmp_path, tensors_of, make_folder, fuse
):
    quantize_checkpoint(glm, tmp_path / "packed", "compressed-tensors")
    tensors = tensors_of(tmp_path / "packed")
    for expert in range(4):
        tensors[f"model.layers.1.mlp.experts.{expert}.up_proj.weight_global_scale"] *= 10
    apart = make_folder(tensors, **Checkpoint.open(tmp_path / "packed").config)
    packer = MoEExpertPacker.from_pretrained(apart, fuse_gate_up=fuse)
    convert_checkpoint(apart, tmp_path / "stacked", packer, max_workers=1, device="cpu")

    checkpoint = Checkpoint.open(tmp_path / "stacked")
    assert tensors_of(tmp_path / "stacked")["model.layers.1.mlp.experts.down_proj.weight_packed"].ndim == 3
    assert list(checkpoint.names) == list(Checkpoint.open(glm).names)
    for module in packed_modules(checkpoint):
        ours = dequantize(checkpoint.read(f"{module}.weight"))
        torch.testing.assert_close(ours, decompress(tensors, module), **TWO_BF16_ROUNDINGS)
    assert ["tensor scale differs" in warning for warning in describe(checkpoint)["warnings"]] == [True]

    dequantize_checkpoint(apart, tmp_path / "a")
    dequantize_checkpoint(tmp_path / "stacked", tmp_path / "b")
    a, b = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in "ab")
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "entry", "module", "listed"),
    [
        ("modelopt", "model.layers.1.self_attn*", "model.layers.1.self_attn.o_proj", True),
        ("modelopt", "model.layers.1.*", "model.layers.10.mlp.up_proj", False),
        ("modelopt", "model.layers.1", "model.layers.1.mlp.up_proj", True),
        ("modelopt", "mlp.gate", "model.layers.1.mlp.gate_proj", False),
        ("compressed-tensors", "re:.*mlp.gate$", "model.layers.1.mlp.gate", True),
        ("compressed-tensors", "re:.*mlp.gate$", "model.layers.1.mlp.gate_proj", False),
        ("compressed-tensors", "model.layers.1.mlp", "model.layers.1.mlp.up_proj", False),
    ],
)
def test_lists_of_unpacked_modules_take_names_globs_and_patterns(method, entry, module, listed):
    assert Declaration(method, ("lm_head", entry)).leaves_unpacked(module) == listed


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "blocks of 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP4"}}}, "MXFP4"),
        (group(type="float", num_bits=4, group_size=64), "float4 weights in blocks of 64"),
        (group(type="int", num_bits=4, group_size=128), "int4"),
        (group() | {"transform_config": {"config_groups": {}}}, "rotated"),
        (group() | {"ignore": ["re:("]}, "cannot be read"),
        ("nvfp4", "cannot be read"),
    ],
)
def test_other_formats_are_refused_by_name(make_folder, declared, cause):
    with pytest.raises(Refusal, match=rf"config\.json.*{cause}"):
        Checkpoint.open(make_folder({"a.weight": torch.ones(2, 16)}, quantization_config=declared))
