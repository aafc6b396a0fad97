import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from adapter_files import weights
from tiny_models import adapted

import nibble as api
from nibble.checkpoint.adapter import save_adapter
from nibble.errors import Refusal
from nibble.memory import fit
from nibble.memory.advice import advice
from nibble.memory.planner import plan
from nibble.memory.run import RunPlan
from nibble.memory.setup import read_setup
from nibble.model.block import Block
from nibble.model.contexts import tiles
from nibble.model.layers.mlp import Router
from nibble.model.lora.adapters import extract_adapter
from nibble.model.settings import ON_EXPERTS
from nibble.train.run.disk import folder_bytes
from nibble.train.run.job import Job
from nibble.train.settings import RlSettings, SftSettings

NODE = "model.parallel={tp: 4, ep: 4, etp: 2}"
LEAN = ("lora.experts=shared-outer", "model.recompute=true")
PUBLISHED = "lora.rank=64"


@pytest.fixture
def on_h100s(monkeypatch):
    monkeypatch.setattr("nibble.model.loading.placement.host_bytes", lambda: 20e9)
    monkeypatch.setattr(fit, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(fit, "room_here", lambda *_: fit.GPUS["H100"] - fit.GPU_RESERVE)
    monkeypatch.setattr(fit, "host_room_here", lambda *_: 0)


@pytest.fixture(scope="module")
def packed_glm52(glm52_with):
    return glm52_with(quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})


def planned(model, settings, ranks=8, adapter=None, sampler=None):
    return RunPlan(Job(str(model), Path("out"), adapter, sampler=sampler), settings, ranks)


def refusal(*arguments, **more):
    with pytest.raises(Refusal) as caught:
        planned(*arguments, **more)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_following_the_advice_makes_glm52_fit_a_node_of_h100s(on_h100s, packed_glm52):
    settings = SftSettings.load(None, [NODE, PUBLISHED, "lora.experts=each", "model.recompute=false"])
    advised = re.findall(r"[\w.]+=[\w-]+", refusal(packed_glm52, settings))
    assert set(LEAN) <= set(advised)
    planned(packed_glm52, SftSettings.load(None, [NODE, PUBLISHED, *advised]))


@pytest.mark.parametrize("shape", ["qwen3-30b", "qwen3.5-35b"])
@pytest.mark.parametrize("kind", [SftSettings, RlSettings])
def test_the_defaults_fit_32_gb_and_a_folder_of_8(on_h100s, monkeypatch, shape, kind):
    monkeypatch.setattr(fit, "room_here", lambda *_: 32e9 - fit.GPU_RESERVE)
    run = planned(shape, kind(), ranks=1)
    assert run.micro_batch_tokens >= 4096 < run.longest < 40960
    architecture = read_setup(shape, kind(), 1).architecture
    assert folder_bytes(kind(), run.lora, architecture.lora_values(run.lora)) < 8e9


def test_a_sequence_that_fits_only_with_offloading_is_refused_with_that_setting(on_h100s, monkeypatch):
    monkeypatch.setattr(fit, "room_here", lambda *_: fit.GPUS["32 GB"] - fit.GPU_RESERVE)
    monkeypatch.setattr(fit, "host_room_here", lambda *_: 1e9)
    monkeypatch.setattr("nibble.model.loading.placement.host_bytes", lambda: 100e9)
    monkeypatch.setattr("nibble.memory.run.require_disk", lambda *_: None)
    settings, length = SftSettings(max_length=262144), 60000
    run = planned("qwen3.5-35b", settings, ranks=1)
    with pytest.raises(Refusal, match=r"tokens fit, .*; with model\.offload=true, this one fits"):
        run.require_room(settings, length)
    with pytest.raises(Refusal, match=r"left unset$"):
        run.require_room(settings, 262144)
    settings = SftSettings.load(None, ["max_length=262144", "model.offload=true"])
    planned("qwen3.5-35b", settings, ranks=1).require_room(settings, length)


def test_only_a_lora_on_routed_experts_has_the_small_default(tiny, glm):
    def lora(model, **given):
        found = read_setup(str(model), SftSettings.parse({"lora": given}), 1).settings.lora
        return found.rank, found.experts

    assert lora(glm) == tuple(ON_EXPERTS.values()) and lora(glm, rank=32) == (32, ON_EXPERTS["experts"])
    assert lora(tiny("llama"))[0] == lora(glm, experts="none")[0] == lora(glm, targets=["o_proj"])[0] == 64


def test_a_bf16_base_is_told_to_pack(on_h100s, glm52_with):
    assert "nibble quantize --pack all" in refusal(glm52_with(), SftSettings.load(None, [NODE, *LEAN]))


def test_one_card_is_told_how_many_it_takes(on_h100s, packed_glm52):
    assert "8 ranks with model.parallel" in refusal(packed_glm52, SftSettings.load(None, LEAN), ranks=1)


def test_a_small_gpu_is_told_to_lower_the_rank_and_not_to_find_another():
    setup = read_setup("qwen3-30b", SftSettings.load(None, ["model.recompute=true", PUBLISHED]), 4096)
    said = advice(setup, 1, fit.GPUS["24 GB"] - fit.GPU_RESERVE)
    assert "lora.rank=" in said and "ranks" not in said


def test_rl_is_refused_only_if_the_cache_cannot_hold_one_sample(on_h100s, packed_glm52):
    planned(packed_glm52, RlSettings.load(None, [NODE, *LEAN, PUBLISHED, "max_tokens=8192", "groups=64"]))
    settings = RlSettings.load(None, [NODE, *LEAN, PUBLISHED, "max_tokens=150000"])
    assert "max_tokens=" in refusal(packed_glm52, settings)


def test_on_a_cpu_the_machines_memory_decides(glm):
    settings = SftSettings.load(None, ["model.device=cpu"])
    planned(glm, settings, 1)
    assert "needs a larger machine" in refusal("glm52", settings, ranks=1)


def test_a_stored_adapter_counts_rather_than_the_lora_settings(glm, tmp_path, monkeypatch):
    save_adapter(tmp_path / "adapter", extract_adapter(adapted(glm, "shared-outer"), "glm"))
    monkeypatch.setattr(fit, "room_here", lambda *_: 3e6)
    given = ["model.device=cpu", "micro_batch_tokens=16", "max_length=16", PUBLISHED, "lora.experts=each"]
    refusal(glm, settings := SftSettings.load(None, given), 1)
    planned(glm, settings, 1, tmp_path / "adapter")


def test_left_unset_recompute_takes_as_many_layers_as_each_micro_batch_needs(on_h100s, packed_glm52):
    def layers(*overrides):
        run = planned(packed_glm52, SftSettings.load(None, [NODE, "max_length=9", *overrides]))
        return lambda tokens: run.savings(tokens).layers

    assert layers(PUBLISHED)(4096) == 78
    small = layers(no_experts := "lora.experts=none")
    assert 0 == small(64) < small(2048) < small(4096) < 78
    assert (layers("model.recompute=true")(64), layers(no_experts, "model.recompute=false")(2048)) == (78, 0)


def test_a_chat_of_32000_tokens_is_planned_whole_and_one_that_cannot_fit_is_refused(on_h100s):
    run = planned("qwen3-30b", settings := SftSettings(), ranks=1)
    assert run.longest is None and run.savings(8192).layers == 0 < run.savings(32000).layers
    run.require_room(settings, 32000)
    longest = planned("qwen3.5-35b", settings, ranks=1).longest
    run = planned("qwen3.5-35b", SftSettings(max_length=262144), ranks=1)
    run.require_room(settings, longest)
    with pytest.raises(Refusal, match=rf"a sequence of [\d,]+ tokens needs .* up to {longest:,} tokens fit"):
        run.require_room(settings, longest + 256)


def test_a_leader_recomputes_so_that_its_followers_need_not_and_some_prompts_cannot_be_shared(on_h100s):
    run = planned("qwen3-30b", RlSettings(max_length=32768), ranks=1)
    leader, follower = run.sharing(1920, 8704, 8704)
    assert run.savings(8704).layers == follower.layers == 0 < leader.layers < 48
    assert (
        run.sharing(1920, 4096, 4096) == (follower, follower) and run.sharing(10**5, 110000, 110000) is None
    )


def test_262144_tokens_fit_an_h100_with_tiles_and_the_fewest_inputs_on_the_host(on_h100s, monkeypatch):
    monkeypatch.setattr(fit, "host_room_here", lambda *_: 64e9)
    run = planned("qwen3.5-35b", settings := SftSettings(), ranks=1)
    assert run.longest is None
    run.require_room(settings, 262144)
    layers, tile, on_host = run.savings(262144)
    assert (layers, tile) == (40, 8192) and 0 < on_host < 40
    assert run.savings(147456)[1:] == (8192, 0) and run.savings(32000)[1:] == (0, 0)
    monkeypatch.setattr(fit, "host_room_here", lambda *_: 3.5 * 2**30)
    assert planned("qwen3.5-35b", settings, ranks=1).most_savings(262144).on_host == 3


@pytest.fixture
def forward_calls(monkeypatch):
    """Each layer's tokens, number and recompute, in training. `limit` says which run out of memory."""
    calls, forward = SimpleNamespace(seen=[], limit=lambda *_: False), Block.forward

    def watched(block, stream, context):
        if torch.is_grad_enabled():
            calls.seen.append(call := (len(stream.x), block.layer + 1, context.is_recomputing))
            if calls.limit(*call):
                torch.empty(2**60, dtype=torch.uint8)
        return forward(block, stream, context)

    monkeypatch.setattr(Block, "forward", watched)
    return calls


def test_a_run_short_of_memory_recomputes_only_for_its_long_chat_and_ends_with_the_same_bytes(
    glm, tmp_path, monkeypatch, forward_calls
):
    rows = [{"prompt": "a", "completion": " no" * words} for words in (3, 510)]
    settings = SftSettings.load(None, ["model.device=cpu", "model.recomputed_layers=2"])
    setup = replace(read_setup(str(glm), settings, 512), device="cpu", sequence_tokens=512)

    def train(out, room):
        monkeypatch.setattr(fit, "room_here", lambda *_: room)
        forward_calls.seen.clear()
        adapter = api.sft(
            glm, rows, tmp_path / out, batch_size=1, micro_batch_tokens=64, model={"device": "cpu"}
        )
        return weights(adapter), {call[:2] for call in forward_calls.seen if call[2]}

    ample, recomputed = train("ample", 1e12)
    assert not recomputed
    short, recomputed = train("short", plan(setup).peak / fit.SHARE_TO_FILL)
    assert short == ample and recomputed and min(recomputed)[0] > 500


def test_a_step_that_runs_out_of_memory_is_taken_again_with_less(glm, tmp_path, forward_calls, capsys):
    rows = [{"prompt": f"{n}", "completion": " no" * 100} for n in range(8)]

    def losses(out):
        api.sft(glm, rows, tmp_path / out, steps=2, batch_size=8, lr=0.01)
        lines = map(json.loads, (tmp_path / out / "metrics.jsonl").read_text().splitlines())
        return [line[name] for line in lines for name in ("loss", "grad_norm")]

    ample = losses("ample")
    forward_calls.limit = lambda tokens, layer, is_recomputed: (
        layer == 3 and (tokens > 300 or not is_recomputed)
    )
    assert losses("short") == pytest.approx(ample, rel=1e-3)
    changes = re.findall(r"taken again, with (every layer|micro-batches)", capsys.readouterr().err)
    assert changes[:2] == ["every layer", "micro-batches"]


def test_a_long_chat_that_runs_out_of_memory_is_taken_again_in_tiles(glm, tmp_path, monkeypatch, capsys):
    def metrics(out):
        rows = [{"prompt": "a", "completion": " no" * 300}]
        api.sft(glm, rows, tmp_path / out, steps=1, batch_size=1, micro_batch_tokens=64)
        line = json.loads((tmp_path / out / "metrics.jsonl").read_text())
        return line["loss"], line["grad_norm"]

    def limited(router, x_SD, context):
        if len(x_SD) > 128:
            torch.empty(2**60, dtype=torch.uint8)
        return forward(router, x_SD, context)

    ample, forward = metrics("ample"), Router.forward
    monkeypatch.setattr(tiles, "TOKENS_A_TILE", 128)
    monkeypatch.setattr(Router, "forward", limited)
    assert metrics("short") == pytest.approx(ample, rel=1e-3)
    assert "again, with every layer recomputed, tiles of 128 tokens" in capsys.readouterr().err


def test_rl_takes_its_update_again_with_the_same_figures(glm, tmp_path, forward_calls):
    def figures(out):
        settings = {"steps": 1, "max_tokens": 9, "group_size": 4, "top_k": 50, "micro_batch_tokens": 24}
        api.rl(
            glm,
            lambda completion_ids, **_: [ids[0] for ids in completion_ids],
            [{"prompt": "a"}],
            tmp_path / out,
            evaluation_samples=0,
            **settings,
        )
        line = json.loads((tmp_path / out / "metrics.jsonl").read_text())
        return [line[name] for name in ("loss", "grad_norm", "logprob_gap", "step_kl")]

    ample = figures("ample")
    failing = len(forward_calls.seen) * 2  # In the last micro-batch, when the others have their gradients.
    forward_calls.limit = lambda *_: len(forward_calls.seen) == failing
    assert figures("short") == ample and len(forward_calls.seen) > failing


def test_what_cannot_fit_is_refused_with_sizes_and_the_state_saved(glm, tmp_path, forward_calls):
    rows = [{"prompt": "a", "completion": " no" * words} for words in (3, 3, 600, 3, 3)]
    forward_calls.limit = lambda tokens, *_: tokens > 500
    with pytest.raises(
        Refusal, match=r"step (\d) does not fit the memory: .* 60\d tokens, with 3 layers"
    ) as caught:
        api.sft(glm, rows, tmp_path, batch_size=1, micro_batch_tokens=64)
    step = int(str(caught.value).split()[1])
    assert (tmp_path / f"state/step-{step - 1:08}").is_dir() and weights(tmp_path / "adapter")


def test_left_unset_the_micro_batch_is_as_large_as_there_is_room_for(on_h100s, packed_glm52):
    def tokens(*overrides):
        return planned(
            packed_glm52, SftSettings.load(None, [NODE, "max_length=9", *overrides])
        ).micro_batch_tokens

    small = "lora.experts=none"
    assert (tokens(small), tokens(PUBLISHED), tokens("lora.rank=72")) == (8192, 8192, 4096)
    assert tokens(small, "micro_batch_tokens=4096") == tokens(small, "model.fused=false") == 4096
    assert tokens("model.recompute=false") < 4096


def test_samples_longer_than_a_micro_batch_are_planned_whole(nibble):
    record = json.loads(nibble("memory", "qwen3-30b", "--rl", "--set=max_tokens=16001", "--json"))
    assert record["tokens"] == 16000


def test_on_unified_memory_a_plan_has_what_the_host_can_give(monkeypatch):
    spark = SimpleNamespace(is_integrated=True, total_memory=130e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: spark)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (40e9, 130e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 1e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=120e9))
    assert fit.room_here("cuda") == 121e9 + fit.CONTEXT - fit.GPU_RESERVE
