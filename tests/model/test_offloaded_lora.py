"""With the experts' LoRA and its optimizer in host memory too, it is the same run."""

import json
from dataclasses import replace

import pytest
import torch
from adapter_files import weights
from made_up_models import CONFIGS, forking, made_up, worst_error

import nibble as api
from nibble.checkpoint import Checkpoint
from nibble.memory import fit
from nibble.memory.planner import host_plan, offloaded_lora_bytes, plan
from nibble.memory.setup import SHAPES, read_setup
from nibble.model.loading import placement
from nibble.model.lora.others import frozen_copy
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.train.optimizer import Optimizer
from nibble.train.settings import RlSettings, SftSettings
from nibble.train.sft.loop import mean_loss

CONFIG = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 4, "mlp_only_layers": []}
MLP = ("gate_proj", "up_proj", "down_proj")


def trained(model, length):
    """Each step has two waves, and is clipped. Sampling comes between them."""
    optimizer, sampler = Optimizer(model, SftSettings(lr=1e-3, clip_grad=1e-3)), EmbeddedSampler(model, 0)
    logs, samples = [], []
    for step in (1, 2):
        loss = mean_loss(model, forking(length), 1)
        logs += [loss, optimizer.step(step, loss)["grad_norm"]]
        sampler.publish(step)
        samples += sampler.sample([[5, 6, 7], [9, 3]], 2, Sampling(4, frozenset()), step)
    return logs, samples, {name: tensor.cpu() for name, (tensor, _) in optimizer.tensors().items()}


@pytest.mark.parametrize(("experts", "layers", "away"), [("shared-outer", 4, 12), ("each", 3, 18)])
def test_losses_weights_moments_and_samples_have_the_same_bits(monkeypatch, experts, layers, away):
    monkeypatch.setattr("nibble.model.loading.offload.TOKENS_A_WAVE", 24)
    lora = {"experts": experts, "dtype": "bf16"}
    staying, going = (
        made_up(CONFIG, "experts", lora, offloaded_layers=layers, offload_lora=each) for each in (False, True)
    )
    assert sum(held.is_offloaded for held in going.trainable.values()) == away
    found, expected = trained(going, 12), trained(staying, 12)
    assert found[:2] == expected[:2]
    assert all(found[2][name].equal(tensor) for name, tensor in expected[2].items())
    copies = frozen_copy(going)
    assert all(copies[module].b.equal(lora.b) for module, lora in frozen_copy(staying).items())


def test_the_device_holds_two_layers_of_it():
    model = made_up(CONFIG, "experts", {"experts": "each", "targets": MLP}, offload=True, offload_lora=True)
    model.publish()
    loras = [each.lora for each in model.projections.values() if each.lora]
    places = [
        {x.data_ptr() for each in group for x in (each.a, each.b)}
        for group in (loras, [each.published for each in loras])
    ]
    assert (len(loras), *map(len, places)) == (4 * 3, 2 * 6, 2 * 6)


def first_token(completion_ids, **_):
    return [ids[0] for ids in completion_ids]


def test_rl_resumes_whole_wherever_its_lora_then_lives(three_sparse_layers, tmp_path):
    def run(name, steps, offload_lora):
        settings = {"max_tokens": 4, "group_size": 4, "evaluation_samples": 0, "micro_batch_tokens": 8}
        settings |= {"lr": 0.02, "entropy_bonus": 0.1, "kl_coefficient": 0.1, "max_step_kl": 0.01}
        model = {"offloaded_layers": 3, "offload_lora": offload_lora}
        out, prompts = tmp_path / name, [{"prompt": "a"}]
        adapter = api.rl(three_sparse_layers, first_token, prompts, out, steps=steps, model=model, **settings)
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        names = "loss", "grad_norm", "entropy_grad_norm", "kl", "step_kl", "reward_mean", "step_scale"
        return [[line[name] for name in names] for line in lines], weights(adapter)

    expected = run("staying", 3, False)
    run("going", 1, True), run("going", 2, True)
    logs, adapter = run("going", 3, False)
    assert logs == expected[0] and logs[1][-1] < 1
    assert adapter == expected[1]


def glm52_on_an_h100(kind, *overrides):
    setup = replace(read_setup("glm52", kind.load(None, overrides), 4096), least_cache=True)
    return fit.with_offload_chosen(setup, fit.GPUS["H100"] - fit.GPU_RESERVE)


def test_the_plan_sends_the_lora_along_only_where_it_does_not_fit():
    assert not offloaded_lora_bytes(glm52_on_an_h100(SftSettings))
    assert not offloaded_lora_bytes(glm52_on_an_h100(SftSettings, "lora.rank=64", "model.offload_lora=false"))
    setup = glm52_on_an_h100(RlSettings, "lora.rank=64", "model.offload=true")
    # 256 experts, each with three factors of 2,048 x 64 in fp32.
    assert offloaded_lora_bytes(setup) == [256 * 3 * 2048 * 64 * 4] * 75
    assert plan(setup).peak < 70e9 and host_plan(setup).lora > 7.5e9 * 16


@pytest.mark.parametrize(("rank", "goes"), [(8, False), (64, True)])
def test_loading_to_sample_does_so_too(monkeypatch, rank, goes):
    monkeypatch.setattr(placement, "is_apart_from_host", lambda _: True)
    monkeypatch.setattr(placement, "free_bytes", lambda _: 84e9)
    monkeypatch.setattr(placement, "host_bytes", lambda: 500e9)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    monkeypatch.setattr(Checkpoint, "__contains__", lambda *_: True)
    monkeypatch.setattr(Checkpoint, "is_packed", lambda _, name: ".experts." in name)
    architecture, lora = (
        read_setup("glm52", SftSettings(), 1).architecture,
        LoraSettings(rank=rank, experts="shared-outer"),
    )
    chosen = placement.placed(Checkpoint(None, {}, None, {}), architecture, ModelSettings(device="cpu"), lora)
    assert (chosen.offloaded_layers, chosen.offload_lora) == (75, goes)


@pytest.mark.gpu
def test_on_a_gpu_at_real_widths_under_graphs(monkeypatch):
    monkeypatch.setattr("nibble.model.loading.offload.TOKENS_A_WAVE", 1200)
    config = json.loads((SHAPES / "qwen3-30b/config.json").read_text())
    config |= {"num_hidden_layers": 4, "vocab_size": 9000, "num_experts": 32}
    lora = {"targets": MLP, "dtype": "bf16", "rank": 16, "alpha": 4, "experts": "shared-outer"}
    held = {"device": "cuda", "dtype": "bf16", "fused": True, "offload": True}
    staying, going = (made_up(config, "experts", lora, "cuda", offload_lora=x, **held) for x in (False, True))
    assert [each.parameter.is_pinned() for each in going.trainable.values()].count(True) == 12
    found, expected = trained(going, 600), trained(staying, 600)
    assert found[0] == pytest.approx(expected[0], rel=1e-4) and worst_error(found[2], expected[2]) < 1e-3
    assert found[1] == expected[1]
