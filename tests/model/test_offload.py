"""With its experts in host memory, it is the same model."""

import json
from dataclasses import replace
from itertools import cycle

import pytest
import torch
from made_up_models import CONFIGS, forking, made_up, scores_and_gradients, worst_error

import nibble as api
from nibble.errors import Refusal
from nibble.memory import fit
from nibble.memory.planner import offloaded_bytes, plan
from nibble.memory.setup import SHAPES, read_setup
from nibble.model.load import load_model
from nibble.model.loading import expert_cache, placement
from nibble.model.loading.offload import Offload
from nibble.model.settings import ModelSettings
from nibble.ops.linear.projection import DenseLayer
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.system import free_memory
from nibble.train.batches import micro_batches
from nibble.train.settings import SftSettings
from nibble.train.sft.loop import mean_loss

CONFIG = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 5, "mlp_only_layers": [1]}
PROMPTS = [[5, 6, 7], [9, 3]]


def same(found, expected):
    return all(found[name].equal(expected[name]) for name in expected)


def samples(sampler, seed=0):
    return sampler.sample(PROMPTS, 2, Sampling(9, frozenset()), seed)


def with_room_for(experts, sampler, monkeypatch):
    offload, holding = sampler.engine.model.offload, sampler.engine.model.expert_cache.holding
    size = sum(tensor[0].nbytes for tensor in offload.host[offload.layers[0]].values())
    monkeypatch.setattr(sampler.engine.model.expert_cache, "holding", lambda _: holding(experts * size))
    monkeypatch.setattr(expert_cache, "_unusable_bytes", lambda: 0)
    monkeypatch.setattr(expert_cache, "STEPS_BETWEEN_CHOICES", 2)


@pytest.mark.parametrize(("pack", "layers"), [("experts", 4), (None, 3)])
def test_gradients_and_samples_are_those_of_the_resident_model(monkeypatch, pack, layers):
    resident, offloaded = (
        made_up(CONFIG, pack, recompute=True),
        made_up(CONFIG, pack, offloaded_layers=layers),
    )
    expected, sampler = scores_and_gradients(resident, forking(12)), EmbeddedSampler(offloaded, 0)
    with_room_for(5, sampler, monkeypatch)
    for seed in range(2):  # Sampling and training leave other experts in the same memory.
        assert same(scores_and_gradients(offloaded, forking(12)), expected)
        assert samples(sampler, seed) == samples(EmbeddedSampler(resident, 0), seed)


def test_a_large_step_sends_whole_layers_with_the_published_lora(monkeypatch):
    resident, offloaded = (
        made_up(CONFIG, "experts", recompute=True),
        made_up(CONFIG, "experts", offload=True, offload_lora=True),
    )
    sampler, cache, large = EmbeddedSampler(offloaded, 0), offloaded.expert_cache, cycle([True, False])
    monkeypatch.setattr(cache, "before_step", lambda is_large, begin=cache.before_step: begin(next(large)))
    assert samples(sampler) == samples(EmbeddedSampler(resident, 0))
    assert offloaded.offload.crossed == 5 * 4  # Five of nine steps, and four layers.
    assert mean_loss(offloaded, forking(12), 100) == mean_loss(resident, forking(12), 100)


@pytest.mark.parametrize(("wave", "waves"), [(1000, 1), (24, 2)])
def test_a_weight_crosses_once_each_way_for_all_the_micro_batches_of_a_wave(monkeypatch, wave, waves):
    monkeypatch.setattr("nibble.model.loading.offload.TOKENS_A_WAVE", wave)
    models, examples = [made_up(CONFIG, "experts", offload=each) for each in (False, True)], forking(12)
    assert [len(each.tree) for each in micro_batches(models[1], examples, 1)] == [11, 9, 9, 5]
    assert mean_loss(models[1], examples, 1) == pytest.approx(mean_loss(models[0], examples, 1), rel=1e-6)
    expected, found = (
        {name: held.parameter.grad for name, held in each.trainable.items()} for each in models
    )
    assert worst_error(found, expected) < 1e-5
    # Of four layers, the two that a pass ends with are there for the next.
    assert models[1].offload.crossed == 2 + waves * 2 * 2


def test_rl_and_distillation_from_another_adapter_log_what_resident_runs_do(packed_glm, tmp_path):
    def logs(layers):
        out, rows = tmp_path / str(layers), [{"prompt": "a", "completion": " no" * n} for n in (3, 9, 14)]
        shared = {"model": {"offloaded_layers": layers}, "micro_batch_tokens": 16, "steps": 2, "lr": 0.01}
        rl = {"max_tokens": 6, "group_size": 4, "entropy_bonus": 0.1, "evaluation_samples": 0}
        teacher = api.rl(packed_glm, first_token, [{"prompt": "a"}], out / "rl", **shared, **rl)
        api.distill(packed_glm, teacher, rows, out / "distill", batch_size=3, held_out=0, **shared)
        lines = [json.loads(x) for run in ("rl", "distill") for x in (out / run / "metrics.jsonl").open()]
        names = "loss", "grad_norm", "entropy_grad_norm", "reward_mean"
        return [line[name] for line in lines for name in names if name in line]

    resident = logs(0)
    assert len(resident) == 12 and logs(2) == pytest.approx(resident, rel=2e-3, abs=1e-6)


def first_token(completion_ids, **_):
    return [ids[0] for ids in completion_ids]


def test_the_device_holds_two_layers_of_experts():
    model = made_up(CONFIG, "experts", offload=True)
    stacks = {x.data_ptr() for name, x in model.named_buffers() if name.endswith("codes")}
    assert (model.offload.layers, len(stacks)) == ([0, 2, 3, 4], 2 * 3)


def test_rows_with_padding_behind_them_keep_it():
    offload, values = Offload([0, 1, 2], torch.device("cpu")), torch.randn(3, 2, 4, 8)
    bases = [DenseLayer(torch.nn.Parameter(each.clone()[..., :5], False)) for each in values]
    for layer, base in enumerate(bases):
        offload.adopt(layer, "up_proj", base)
    for layer, base in enumerate(bases):
        offload.bring(layer, backward=False)
        assert base.weight.equal(values[layer, ..., :5]) and base.weight.stride() == (32, 8, 1)


def test_the_experts_that_stay_are_the_most_used():
    model = made_up(CONFIG, "experts", offload=True)
    cache, size = model.expert_cache, sum(x[0].nbytes for x in model.offload.host[0].values())
    for layer, chosen in [(0, [1, 2]), (0, [1, 3]), (3, [4, 5]), (3, [4, 6]), (3, [4, 7])]:
        cache.bring(layer, torch.tensor([chosen]))
    with cache.holding(2.5 * size):
        assert cache._slots.keys() == {(0, 1), (3, 4)}
        cache.bring(3, torch.tensor([[4, 5], [5, 6]]))
    assert cache.take_fetched_bytes() == (10 + 2) * size


def test_the_kernel_copies_the_touched_experts_from_wherever_they_lie(triton_device):
    from nibble.ops.experts.fetch import fetch
    from nibble.system.pinned import pinned_copy

    for width in (20_000, 7):
        values = torch.randint(1, 255, (3, 1, width), dtype=torch.uint8, device=triton_device)
        on_host, target = pinned_copy(values), torch.zeros_like(values)
        addresses = [on_host[0].data_ptr(), 0, values[2].data_ptr()]
        fetch(target, *(torch.tensor(x, device=triton_device) for x in (addresses, [True, False, True])))
        assert target[::2].equal(values[::2]) and not target[1].any()


def on_a_gpu(shape, gb, *overrides):
    setup = replace(read_setup(shape, SftSettings.load(None, overrides), 4096), sequence_tokens=1024)
    return fit.with_offload_chosen(setup, gb * 1e9)


def test_the_plan_offloads_only_what_it_must():
    assert not offloaded_bytes(on_a_gpu("qwen3-30b", 30))
    assert not offloaded_bytes(on_a_gpu("qwen3-30b", 10, "model.offload=false"))
    few, many = (on_a_gpu("qwen3-30b", gb) for gb in (20, 14))
    assert 0 < len(offloaded_bytes(few)) < len(offloaded_bytes(many)) < 48
    assert plan(few).peak < 20e9 < plan(few.changed("model", offloaded_layers=0)).peak
    # 128 experts of three matrices of 768 x 2,048, at 4.5 bits a value.
    assert offloaded_bytes(few)[0] == pytest.approx(128 * 3 * 768 * 2048 * 4.5 / 8, rel=1e-4)


def test_a_cpu_does_not_offload_to_itself_and_says_so(packed_glm, nibble, tmp_path, capsys):
    said = "model.offload has no effect, since the CPU computes in host memory already."
    assert load_model(packed_glm, settings=ModelSettings(device="cpu", offload=True)).offload is None
    assert capsys.readouterr().err.count(said) == 1
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "yes", "completion": "no"}')
    arguments = ["--model", packed_glm, "--data", rows, "--out", tmp_path / "run", "--steps=1"]
    assert nibble("sft", *arguments, "--set=model={device: cpu, offload: true}").count(said) == 1


@pytest.mark.parametrize(
    ("own", "folder", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_cgroup_with_too_little_memory_is_refused_before_a_weight_is_read(
    packed_glm, tmp_path, monkeypatch, own, folder, limit, stat
):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / limit).write_text("3000000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 900000000\n{stat} 1000000000\n")
    (tmp_path / "own").write_text(f"7:cpu:/\n{own}\n")
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(placement.Checkpoint, "read", None)
    with pytest.raises(Refusal, match=r"experts of 2 layers .* takes 4 GB, and this process may have 2$"):
        load_model(packed_glm, settings=ModelSettings(device="cpu", offloaded_layers=2))


@pytest.mark.gpu
def test_on_a_gpu_at_real_widths_under_graphs(monkeypatch):
    config = json.loads((SHAPES / "qwen3-30b/config.json").read_text())
    config |= {"num_hidden_layers": 4, "vocab_size": 9000, "num_experts": 32}
    lora = {"targets": ("gate_proj", "up_proj", "down_proj"), "dtype": "bf16", "rank": 16, "alpha": 4}
    resident, offloaded = (
        made_up(config, "experts", lora, "cuda", device="cuda", dtype="bf16", fused=True, **held)
        for held in ({"recompute": True}, {"offload": True})
    )
    sampler, other = EmbeddedSampler(offloaded), EmbeddedSampler(resident)
    with_room_for(20, sampler, monkeypatch)
    for seed in range(2):
        found, expected = (scores_and_gradients(model, forking(600)) for model in (offloaded, resident))
        assert found["logprobs"].equal(expected["logprobs"])
        torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-5)
        assert samples(sampler, seed) == samples(other, seed)
    assert sampler.engine.runner.graphs.captured
    losses = [mean_loss(model, forking(600), 1) for model in (offloaded, resident)]
    found, expected = (
        {name: x.parameter.grad for name, x in each.trainable.items()} for each in (offloaded, resident)
    )
    assert losses[0] == losses[1] and worst_error(found, expected) < 1e-3
