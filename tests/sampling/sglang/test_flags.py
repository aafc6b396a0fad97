import json

import pytest
import torch

from nibble.errors import Refusal
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling.sglang.flags import server_flags
from nibble.sampling.sglang.settings import SglangSettings


def flags_of(model, **lora):
    return server_flags(model, LoraSettings(**lora), SglangSettings(cards=(2, 3)))


def test_a_bf16_base_is_not_declared_packed(glm):
    flags = flags_of(glm, experts="each")
    assert not {"--quantization", "--moe-runner-backend", "--experts-shared-outer-loras"} & set(flags)
    assert flags[flags.index("--tp-size") + 1] == "2"


def test_a_server_is_started_for_the_lora_that_a_run_would_train(glm):
    lora, flags = load_model(glm, None, ModelSettings(device="cpu"), LoraSettings()).lora, flags_of(glm)
    assert flags[flags.index("--max-lora-rank") + 1] == str(lora.rank)
    assert ("--experts-shared-outer-loras" in flags) == (lora.experts == "shared-outer")


def test_keys_that_transformers_leaves_out_are_supplied(glm):
    flags = flags_of(glm)
    supplied = json.loads(flags[flags.index("--json-model-override-args") + 1])
    assert supplied == {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def test_what_sglang_cannot_serve_is_refused(glm, packed_glm, nibble, tmp_path):
    with pytest.raises(Refusal, match=r"kv_b_proj.*--pack experts"):
        flags_of(packed_glm)
    nibble(
        "quantize",
        glm,
        tmp_path / "other",
        "--format",
        "compressed-tensors",
        "--pack",
        "experts",
        "--rounding=nearest",
    )
    with pytest.raises(Refusal, match="--format modelopt"):
        flags_of(tmp_path / "other")


def declared(glm, folder, quantization, wrapped=False):
    """A config alone, which is all that is read before a download."""
    config = json.loads((glm / "config.json").read_text())
    config = {"model_type": "kimi_k25", "text_config": config} if wrapped else config
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


FP8_CHANNELS = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}, "targets": ["Linear"]}
MIXED = {
    "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"},
    "model.layers.1.o_proj": {"quant_algo": "FP8"},
}


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": FP8_CHANNELS}},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
    ],
)
def test_a_base_with_fp8_is_not_declared_nvfp4(glm, tmp_path, quantization):
    flags = flags_of(declared(glm, tmp_path, quantization))
    assert "--quantization" not in flags and "lora_marlin" in flags


def test_modelopts_fp8_is_served_but_for_a_lora_on_its_experts(glm, tmp_path):
    model = declared(glm, tmp_path, {"quant_method": "modelopt", "quant_algo": "FP8"})
    assert not {"--quantization", "--moe-runner-backend"} & set(flags_of(model, targets=("o_proj",)))
    with pytest.raises(Refusal, match="no LoRA for FP8 experts from ModelOpt"):
        flags_of(model)


def test_a_packed_kv_b_proj_is_found_beside_a_vision_tower(glm, tmp_path):
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    with pytest.raises(Refusal, match="kv_b_proj"):
        flags_of(declared(glm, tmp_path, nvfp4, wrapped=True))
    spared = nvfp4 | {"ignore": ["language_model.model.layers.0.self_attn*"]}
    assert "modelopt_fp4" in flags_of(declared(glm, tmp_path, spared, wrapped=True))


def test_a_gpu_with_no_expert_kernels_is_refused_only_for_a_lora_on_experts(glm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (9, 0), (10, 0), (12, 0)].__getitem__)
    with pytest.raises(Refusal, match="GPU 3 is sm120"):
        flags_of(glm)
    assert "triton_v2" in flags_of(glm, targets=("o_proj",))
    assert "triton_v2" in server_flags(glm, LoraSettings(), SglangSettings(cards=(1, 2)))


def test_targets_get_sglangs_names_or_a_refusal(glm, tiny):
    def targets(model, *names):
        flags = flags_of(model, targets=names)
        return flags[flags.index("--lora-target-modules") + 1 : flags.index("--max-device-loras")]

    assert targets(glm, "down_proj") == ["gate_proj", "up_proj", "down_proj"]
    assert targets(tiny("qwen3_5"), "in_proj_qkv") == ["all"]
    with pytest.raises(Refusal, match="no LoRA for in_proj_a, in_proj_b"):
        targets(tiny("qwen3_5"), "all-linear")
