import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tiny_models import adapted

from nibble.checkpoint.adapter import save_adapter
from nibble.errors import Refusal
from nibble.memory import check_fits, fit
from nibble.memory.planner import plan
from nibble.memory.setup import read_setup
from nibble.model.adapters import extract_adapter
from nibble.model.layers.trunk import RecomputedLayer
from nibble.train.settings import RlSettings, SftSettings

NODE = "model.parallel={tp: 4, ep: 4, etp: 2}"
LEAN = ("lora.experts=shared-outer", "model.recompute=true")


@pytest.fixture
def on_h100s(monkeypatch):
    monkeypatch.setattr(fit, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(fit, "room_here", lambda *_: fit.CARDS["H100"] - fit.CARD_RESERVE)


@pytest.fixture(scope="module")
def packed_glm52(glm52_with):
    return glm52_with(quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})


def refusal(model, settings, ranks=8, tokens=4096, adapter=None):
    with pytest.raises(Refusal) as caught:
        check_fits(str(model), settings, ranks, tokens, adapter)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_following_the_advice_makes_glm52_fit_a_node_of_h100s(on_h100s, packed_glm52):
    settings = SftSettings.load(None, [NODE, "model.recompute=false"])
    advised = re.findall(r"[\w.]+=[\w-]+", refusal(packed_glm52, settings))
    assert set(LEAN) <= set(advised)
    check_fits(packed_glm52, SftSettings.load(None, [NODE, *advised]), 8, 4096, None)


def test_a_bf16_base_is_told_to_pack(on_h100s):
    assert "nibble quantize --pack all" in refusal("glm52", SftSettings.load(None, [NODE, *LEAN]))


def test_one_card_is_told_how_many_it_takes(on_h100s, packed_glm52):
    assert "8 ranks with model.parallel" in refusal(packed_glm52, SftSettings.load(None, LEAN), ranks=1)


def test_a_small_card_is_told_to_lower_the_rank_and_not_to_find_another():
    setup = read_setup("qwen3-30b", SftSettings.load(None, ["model.recompute=true"]), 4096).repacked(
        "experts"
    )
    advice = fit.advice(setup, 1, fit.CARDS["24 GB"] - fit.CARD_RESERVE)
    assert re.search(r"lora.rank=(\d+) lora.alpha=\1\b", advice) and "ranks" not in advice


def test_rl_is_refused_only_if_the_cache_cannot_hold_one_sample(on_h100s, packed_glm52):
    check_fits(
        packed_glm52, RlSettings.load(None, [NODE, *LEAN, "max_tokens=8192", "groups=64"]), 8, 4096, None
    )
    settings = RlSettings.load(None, [NODE, *LEAN, "max_tokens=150000"])
    assert "max_tokens=" in refusal(packed_glm52, settings)


def test_on_a_cpu_the_machines_memory_decides(glm):
    settings = SftSettings.load(None, ["model.device=cpu"])
    check_fits(str(glm), settings, 1, 256, None)
    assert "needs a larger machine" in refusal("glm52", settings, ranks=1)


def test_a_stored_adapter_counts_rather_than_the_lora_settings(glm, tmp_path, monkeypatch):
    save_adapter(tmp_path / "adapter", extract_adapter(adapted(glm, "shared-outer"), "glm"))
    monkeypatch.setattr(
        fit.psutil, "virtual_memory", lambda: SimpleNamespace(total=fit.PROCESS_RESERVE + 3e6)
    )
    settings = SftSettings.load(None, ["model.device=cpu"])
    refusal(glm, settings, 1, 16)
    check_fits(str(glm), settings, 1, 16, tmp_path / "adapter")


def test_left_unset_recompute_takes_as_many_layers_as_the_card_needs(on_h100s, packed_glm52):
    def layers(tokens, *overrides):
        settings = SftSettings.load(None, [NODE, LEAN[0], *overrides])
        return sum(map(check_fits(packed_glm52, settings, 8, tokens, None).recomputes, range(78)))

    assert layers(4096) == 78
    no_experts = "lora.experts=none"
    assert 0 == layers(64, no_experts) < layers(2048, no_experts) < layers(4096, no_experts) < 78
    assert (layers(64, "model.recompute=true"), layers(2048, no_experts, "model.recompute=false")) == (78, 0)


def test_a_run_short_of_memory_recomputes_some_layers_and_ends_with_the_same_bytes(
    glm, nibble, tmp_path, monkeypatch
):
    (data := tmp_path / "a.csv").write_text("prompt,completion\na,yes no\n")
    settings = SftSettings.load(None, ["model.device=cpu", "model.recomputed_layers=2"])
    enough = plan(replace(read_setup(str(glm), settings, 4096), device="cpu")).peak / fit.SHARE_TO_FILL + 1
    recomputed, forward = set(), RecomputedLayer.forward
    monkeypatch.setattr(
        RecomputedLayer,
        "forward",
        lambda me, *a, **k: recomputed.add(me.layer_number) or forward(me, *a, **k),
    )

    def train(out, steps, room):
        monkeypatch.setattr(fit, "room_here", lambda *_: room)
        nibble(
            "sft", "--model", glm, "--data", data, "--out", out, "--steps", steps, "--set=model.device=cpu"
        )
        return json.loads((out / "run.json").read_text())["settings"]["model"]["recomputed_layers"]

    assert (train(tmp_path / "ample", 3, 1e12), recomputed) == (0, set())
    assert train(tmp_path / "moved", 1, 1e12) == 0
    assert (train(tmp_path / "moved", 3, enough), recomputed) == (2, {1, 2})
    ample, moved = (tmp_path / name / "adapter/adapter_model.safetensors" for name in ("ample", "moved"))
    assert ample.read_bytes() == moved.read_bytes()


def test_left_unset_the_micro_batch_doubles_where_a_card_has_room(on_h100s, packed_glm52):
    def tokens(*overrides):
        return fit.choose_micro_batch(packed_glm52, SftSettings.load(None, [NODE, *overrides]), 8, None, 0)

    small = "lora.experts=none"
    assert (tokens(small), tokens(*LEAN), tokens(*LEAN, "lora.rank=72")) == (8192, 8192, 4096)
    for setting in ("micro_batch_tokens=4096", "model.fused=false", "model.recompute=false"):
        assert tokens(small, setting) == 4096


def test_samples_longer_than_a_micro_batch_are_planned_whole(on_h100s, packed_glm52, nibble):
    def layers(longest):
        overrides = [NODE, "lora.experts=none", "micro_batch_tokens=64", f"max_tokens={longest}"]
        return check_fits(packed_glm52, RlSettings.load(None, overrides), 8, 64, None, None).recomputed_layers

    assert 0 == layers(64) < layers(4000)
    planned = json.loads(nibble("memory", "qwen3-30b", "--rl", "--set=max_tokens=16001", "--json"))
    assert planned["tokens"] == 16000
