"""What only Gemma has: keys that layers share, a second spelling of its heads, and servers' limits."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import real_templates as real
from in_transformers import config_of
from learning_a_tool import learns_and_plays
from made_up_models import CONFIGS, forking, made_up, scores_and_gradients, worst_error
from safetensors.torch import load_file, save_file
from tiny_models import adapted
from transformers import AutoConfig

import nibble
from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import WEIGHTS, save_adapter
from nibble.checkpoint.convert import dequantize_checkpoint
from nibble.checkpoint.export import export_adapter
from nibble.errors import Refusal
from nibble.model.families import cut, read_architecture
from nibble.model.lora.adapters import extract_adapter
from nibble.ops.tree import TokenTree
from nibble.train.sft.loop import mean_loss

RELEASES = sorted(Path(__file__).with_name("published").glob("*[Gg]emma*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_a_release_reads_as_it_does_once_transformers_has_filled_in_its_defaults_and_saved_it(release):
    stated = release.read_text().partition("\n")[0]
    saved = json.loads(AutoConfig.for_model(**json.loads(stated)).to_json_string(use_diff=False))
    assert read_architecture(saved) == read_architecture(json.loads(stated))


@pytest.mark.parametrize("targets", [("k_proj",), ("down_proj",), ("embed_tokens",)], ids=str)
def test_gradients_reach_what_later_layers_share_however_many_layers_are_recomputed(targets):
    expected, *found = (
        scores_and_gradients(
            made_up(CONFIGS["gemma4_text"], None, {"targets": targets}, recomputed_layers=layers), forking(12)
        )
        for layers in (0, 1, 3)
    )
    assert max(worst_error(each, expected) for each in found) < 1e-4


def test_each_micro_batch_of_an_offloaded_step_keeps_its_own_shared_keys():
    models = [made_up(CONFIGS["gemma4_text"], "experts", offload=each) for each in (False, True)]
    expected, found = (mean_loss(model, forking(12), 1) for model in models)
    assert models[1].offload.crossed and found == pytest.approx(expected, rel=1e-6)
    expected, found = (
        {name: held.parameter.grad for name, held in each.trainable.items()} for each in models
    )
    assert worst_error(found, expected) < 1e-4


def test_shared_keys_do_not_outlive_their_pass():
    model = made_up(CONFIGS["gemma4_text"], recompute=True)
    gc.disable()
    try:
        model(context := model.context(TokenTree([[5, 6, 7]]))).sum().backward()
        context = weakref.ref(context)
        assert context() is None
    finally:
        gc.enable()


def test_layers_that_share_keys_have_no_cache_and_a_cut_model_shares_only_what_is_left(tiny):
    config = config_of(tiny("gemma4_text"))
    assert list(read_architecture(config).cache(1, 64)) == [(0, "keys"), (1, "keys")]
    assert [mixer.source for mixer in read_architecture(cut(config, 2)).mixers] == [None, None]


def test_an_upload_whose_experts_lie_under_moe_is_the_same_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4", True), tmp_path / "upload")
    tensors = load_file(tiny("gemma4", True) / "model.safetensors")
    save_file(
        {k.replace(".experts.", ".moe.experts."): v for k, v in tensors.items()}, folder / "model.safetensors"
    )
    assert Checkpoint.open(folder).names == Checkpoint.open(tiny("gemma4", True)).names
    dequantize_checkpoint(folder, tmp_path / "plain")
    found, expected = (load_file(each / "model.safetensors") for each in (tmp_path / "plain", tiny("gemma4")))
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in expected.items()}


def test_a_server_is_given_only_the_loras_that_it_would_apply_as_trained(tiny, tmp_path):
    for name, targets in (("mlp", None), ("keys", ("k_proj",))):
        save_adapter(tmp_path / name, extract_adapter(adapted(tiny("gemma4"), targets=targets), "base"))
    export_adapter(tiny("gemma4"), tmp_path / "mlp", tmp_path / "served", "vllm")
    stack = "base_model.model.model.language_model.layers.0.experts.base_layer.lora_A.weight"
    assert stack in load_file(tmp_path / "served" / WEIGHTS)
    with pytest.raises(Refusal, match=r"layers\.1\.self_attn\.k_proj gives values too.*--merge"):
        export_adapter(tiny("gemma4"), tmp_path / "keys", tmp_path / "other", "vllm")
    with pytest.raises(Refusal, match="no LoRA for gemma4"):
        export_adapter(tiny("gemma4"), tmp_path / "mlp", tmp_path / "other", "sglang")


@pytest.mark.slow
def test_gemma_4_learns_to_call_a_tool_in_its_own_template_and_then_plays_episodes_with_it(tiny, tmp_path):
    source = real.write_model(shutil.copytree(tiny("gemma4"), tmp_path / "source"), "gemma4_v10")
    config = config_of(source)
    config["text_config"] |= {"max_position_embeddings": 1024, "final_logit_softcapping": 30.0}
    (source / "config.json").write_text(json.dumps(config))
    base = nibble.quantize(source, tmp_path / "nvfp4", rounding="search")
    piers, episodes = learns_and_plays(base, tmp_path, 30, ["all-linear"], max_tokens=40)
    assert len(piers) >= 2 and set(piers) == {"A"}
    assert "Nine." in episodes
