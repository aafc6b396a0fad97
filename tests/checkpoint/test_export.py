import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from tiny_models import adapted, logits_of, random_tokens
from transformers import AutoModelForCausalLM

import nibble as api
from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import Adapter, save_adapter
from nibble.checkpoint.convert import dequantize_checkpoint, quantize_checkpoint
from nibble.checkpoint.export import export_adapter, merge_adapter
from nibble.checkpoint.inspection import describe
from nibble.errors import Refusal
from nibble.model.lora.adapters import extract_adapter
from nibble.nvfp4 import dequantize

TOKENS = torch.arange(48)[None]
EXPERTS = "model.layers.1.mlp.experts"


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def merged_by_hand(folder, adapter):
    model = load(folder)
    for module, (a, b) in adapter.factors.items():
        if a.ndim == 2:
            weight = model.get_submodule(module).weight
        else:
            experts = model.get_submodule(EXPERTS)
            gate, up = experts.gate_up_proj.chunk(2, dim=1)
            weight = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj}[module.split(".")[-1]]
        weight += adapter.alpha / adapter.rank * b @ a
    return model


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("experts", "only"),
    [("each", ""), ("shared", ""), (None, ""), ("shared", f"{EXPERTS}.up_proj"), ("each", EXPERTS)],
)
def test_peft_gives_the_logits_of_merged_weights(glm, make_adapter, tmp_path, experts, only):
    adapter = make_adapter(experts)
    adapter.factors = {module: pair for module, pair in adapter.factors.items() if module.startswith(only)}
    save_adapter(tmp_path / "trained", adapter)
    export_adapter(glm, tmp_path / "trained", tmp_path / "out", "peft")
    expected = merged_by_hand(glm, adapter)(TOKENS).logits
    assert (expected - load(glm)(TOKENS).logits).abs().max() > 0.05
    logits = PeftModel.from_pretrained(load(glm), tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)


def test_sglang_can_get_shared_factors_as_stacks_and_others_by_number(
    glm, make_adapter, tmp_path, tensors_of
):
    shapes = {}
    for experts in ("each", "shared"):
        save_adapter(tmp_path / "trained", make_adapter(experts))
        export_adapter(glm, tmp_path / "trained", tmp_path / experts, "sglang", keep_shared=True)
        shapes[experts] = {
            name: tuple(tensor.shape) for name, tensor in tensors_of(tmp_path / experts).items()
        }
    assert shapes["each"][f"base_model.model.{EXPERTS}.3.gate_proj.lora_A.weight"] == (4, 64)
    assert shapes["shared"][f"base_model.model.{EXPERTS}.gate_proj.lora_A.weight"] == (1, 4, 64)
    assert shapes["shared"][f"base_model.model.{EXPERTS}.down_proj.lora_A.weight"] == (4, 4, 48)
    assert shapes["shared"][f"base_model.model.{EXPERTS}.down_proj.lora_B.weight"] == (1, 64, 4)


@pytest.mark.parametrize("experts", ["each", "shared"])
def test_a_bf16_merge_is_the_sum_rounded_once(glm, make_adapter, tmp_path, experts):
    save_adapter(tmp_path / "trained", make_adapter(experts))
    report = merge_adapter(glm, tmp_path / "trained", tmp_path / "out", "bf16")
    expected = merged_by_hand(glm, make_adapter(experts)).state_dict()
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), expected, rtol=2**-8, atol=1e-7)
    assert report["update_kept"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("size", "low", "high"), [(0.01, -0.05, 0.3), (0.3, 0.95, 1.05)])
def test_an_nvfp4_merge_reports_how_much_survived(packed_glm, make_adapter, tmp_path, size, low, high):
    adapter = make_adapter(size=size)
    save_adapter(tmp_path / "trained", adapter)
    report = merge_adapter(packed_glm, tmp_path / "trained", tmp_path / "out", "nvfp4")
    before, after = Checkpoint.open(packed_glm), Checkpoint.open(tmp_path / "out")

    def values(checkpoint):
        weights = [checkpoint.read(f"{module}.weight") for module in adapter.one_by_one()]
        return torch.cat([dequantize(weight, torch.float32).flatten() for weight in weights])

    intended = torch.cat([(2 * b @ a).flatten() for a, b in adapter.one_by_one().values()])
    change = values(after) - values(before)
    kept = float(change @ intended / (intended @ intended))
    assert low < kept < high
    assert report["update_kept"] == pytest.approx(kept, abs=1e-3)
    assert report["update_noise"] == pytest.approx(
        float((change - kept * intended).norm() / intended.norm()), abs=1e-3
    )
    untouched = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(after.read(untouched).codes, before.read(untouched).codes)
    gate, up = (after.read(f"{EXPERTS}.0.{half}_proj.weight") for half in ("gate", "up"))
    assert gate.tensor_scale == up.tensor_scale


def test_a_bf16_merge_starts_from_the_packed_values(packed_glm, make_adapter, tmp_path):
    save_adapter(tmp_path / "trained", make_adapter())
    merge_adapter(packed_glm, tmp_path / "trained", tmp_path / "out", "bf16")
    dequantize_checkpoint(packed_glm, tmp_path / "plain")
    expected = merged_by_hand(tmp_path / "plain", make_adapter()).state_dict()
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), expected, rtol=2**-8, atol=2e-3)


@pytest.mark.parametrize(
    ("module", "a", "b", "cause"),
    [
        ("model.layers.9.mlp.up_proj", (4, 64), (96, 4), "layers.9.mlp.up_proj, which .* does not have"),
        ("model.layers.0.mlp.up_proj", (4, 64), (80, 4), r"as \[80, 64\], but .* has \[96, 64\]"),
        (f"{EXPERTS}.up_proj", (3, 4, 64), (3, 48, 4), "adapts 3 experts"),
    ],
)
def test_an_adapter_for_another_model_is_refused(glm, tmp_path, module, a, b, cause):
    save_adapter(tmp_path / "trained", Adapter(4, 4, "other", {module: (torch.ones(a), torch.ones(b))}))
    with pytest.raises(Refusal, match=cause):
        export_adapter(glm, tmp_path / "trained", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_bf16_merge_keeps_an_update_that_is_under_half_a_step(glm, make_adapter, tmp_path):
    save_adapter(tmp_path / "trained", adapter := make_adapter(size=0.002))

    def flat(model):
        return torch.cat([weight.flatten() for weight in model.state_dict().values()])

    base = flat(load(glm))
    update = flat(merged_by_hand(glm, adapter)) - base

    def kept(weights):
        return float((weights - base) @ update / (update @ update))

    assert kept((base + update).bfloat16().float()) < 0.5
    for name, into, error in (("a", "bf16", 0.05), ("b", "bf16", 0.05), ("c", "fp32", 1e-4)):
        report = merge_adapter(glm, tmp_path / "trained", tmp_path / name, into)
        found = kept(flat(load(tmp_path / name)))
        assert found == pytest.approx(1, abs=error) and report["update_kept"] == pytest.approx(
            found, abs=1e-3
        )
    assert flat(load(tmp_path / "a")).equal(flat(load(tmp_path / "b")))
    assert flat(load(tmp_path / "a"))[update == 0].equal(base[update == 0])


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("qwen3_5", "in_proj_b"),
        ("qwen3_5_text", "out_proj"),
        ("qwen3_next", "q_proj"),
        ("no latent query", "q_proj"),
    ],
)
def test_what_sglang_cannot_adapt_is_refused(tiny, tmp_path, family, target):
    save_adapter(tmp_path / "trained", extract_adapter(adapted(tiny(family), targets=(target,)), "base"))
    with pytest.raises(Refusal, match=f"no LoRA for {target} in"):
        export_adapter(tiny(family), tmp_path / "trained", tmp_path / "out", "sglang")
    assert not (tmp_path / "out").exists()


def test_a_base_whose_config_vllm_misreads_is_named_and_can_be_mended(make_folder, tmp_path, capsys):
    names = ["model.layers.1.mlp.up_proj", "model.layers.10.mlp.experts.0.up_proj"]
    quantize_checkpoint(
        make_folder({f"{name}.weight": torch.ones(16, 16) for name in names}), old := tmp_path / "old"
    )
    config = json.loads((old / "config.json").read_text())
    assert not any(entry in names[1] for entry in config["quantization_config"]["ignore"])
    config["quantization_config"]["ignore"].append("model.layers.1")
    (old / "config.json").write_text(json.dumps(config))
    save_adapter(tmp_path / "trained", Adapter(1, 1, "", {names[0]: (torch.ones(1, 16), torch.ones(16, 1))}))
    export_adapter(old, tmp_path / "trained", tmp_path / "warned", "vllm")
    said = capsys.readouterr().err
    assert "vLLM takes layer 10 of" in said and "vllm serve" not in said
    assert "vLLM takes this layer for unquantized" in describe(Checkpoint.open(old))["warnings"][0]
    export_adapter(api.quantize(old, tmp_path / "new"), tmp_path / "trained", tmp_path / "out", "vllm")
    assert "vllm serve" in capsys.readouterr().err


@pytest.mark.parametrize("loader", [AutoPeftModelForCausalLM, AutoModelForCausalLM])
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_peft_loads_a_runs_own_adapter_rightly_and_fails_on_shared_factors(
    tiny, tmp_path, monkeypatch, family, loader
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    models = {experts: adapted(tiny(family), experts) for experts in ("each", "shared-outer")}
    for experts, model in models.items():
        save_adapter(tmp_path / experts, extract_adapter(model, str(tiny(family))))
    options, tokens = {"dtype": torch.float32, "experts_implementation": "eager"}, random_tokens(1, 12)
    logits = loader.from_pretrained(str(tmp_path / "each"), **options)(tokens).logits
    torch.testing.assert_close(logits, logits_of(models["each"], tokens.tolist()), atol=3e-5, rtol=0)
    with pytest.raises((ValueError, OSError)):
        loader.from_pretrained(str(tmp_path / "shared-outer"), **options)
