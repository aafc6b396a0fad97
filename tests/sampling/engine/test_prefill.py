"""Large steps, shared prefixes and the FP8 cache in the whole engine, against the trainer on the CPU."""

import pytest
import torch
from made_up_models import CONFIGS, made_up
from sampling.engine.test_on_gpu import WIDE, WIDE_LATENT, build, gaps, signed_gaps, update
from tiny_models import random_tokens

from nibble.ops.choose import Kernels
from nibble.sampling import Question, Sampling
from nibble.sampling.engine import prefixes, runner, sizes
from nibble.sampling.engine.core import Engine
from nibble.sampling.engine.pages import Pages
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.engine.scheduler import Progress, Request, Scheduler
from nibble.sampling.engine.settings import EngineSettings

ON_A_GPU = ["gpt_oss", "glm", "deepseek_v3", "gemma4_text", "qwen3_next", "glm5_next", "deepseek_v4"]


def forms_of(monkeypatch):
    """Those of the steps that run from now on."""
    forms, find = [], runner.Runner._form
    monkeypatch.setattr(runner.Runner, "_form", lambda *given: forms.append(find(*given)) or forms[-1])
    return forms


@pytest.mark.parametrize(
    "name", ["qwen3_5_text", *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU)]
)
def test_tiled_prefill_beside_decoding_groups_gives_the_trainers_logprobs(triton_device, monkeypatch, name):
    monkeypatch.setattr(sizes, "ROWS_TO_READ_PROMPTS", 4)
    monkeypatch.setattr(sizes, "MOST_ROWS", 16 if triton_device == "cpu" else 64)
    monkeypatch.setattr(sizes, "MOST_ROWS_IN_A_GRAPH", 32)
    monkeypatch.setattr("nibble.ops.experts.decoding.MOST_CHOICES", 12 if triton_device == "cpu" else 48)
    monkeypatch.setattr(prefixes, "SHORTEST", 4)
    monkeypatch.setattr(prefixes, "LEAST_SAVED", 4)
    monkeypatch.setattr(prefixes, "STRIDE", 2)
    monkeypatch.setattr(runner, "LONG_RUN", 8)
    monkeypatch.setattr("nibble.ops.attend.paged_latent.KEYS_IN_STEPS_OF", 8)
    lengths, count = ((6, 17), 2) if triton_device == "cpu" else ((30, 120), 9)
    forms, prompts = forms_of(monkeypatch), [random_tokens(n, seed=n).tolist() for n in lengths]
    sampler = EmbeddedSampler(build(name, triton_device), settings=EngineSettings(seats=4))
    groups = sampler.sample(prompts, 2, Sampling(count, frozenset()), 0)
    assert any(form.has_tiles and form.has_groups for form in forms)
    oracle = build(name, "cpu")
    oracle.kernels = Kernels(oracle.kernels.needs._replace(has_triton=False))
    assert gaps(oracle, prompts, groups).max() < 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "changes", "lora"),
    [
        ("qwen3_moe", WIDE, {"rank": 16}),
        ("qwen3_5_moe_text", WIDE | {"shared_expert_intermediate_size": 128}, {"rank": 16}),
        ("deepseek_v3", WIDE | WIDE_LATENT, {"rank": 16, "experts": "shared-outer"}),
    ],
)
def test_long_prompts_in_bf16_follow_the_published_lora_and_new_lengths_compile_nothing(
    monkeypatch, name, changes, lora
):
    import triton

    monkeypatch.setattr(prefixes, "LEAST_SAVED", 1024)
    monkeypatch.setattr(sizes, "MOST_ROWS_IN_A_GRAPH", 1024)
    model, oracle = (
        build(name, *at, changes, "experts", **lora) for at in (("cuda", "bf16"), ("cpu", "fp32"))
    )
    sampler, prompts = EmbeddedSampler(model), [random_tokens(n, seed=n).tolist() for n in (700, 1500)]
    update(model, 1)
    groups = sampler.sample(prompts, 3, Sampling(20, frozenset()), 0)
    update(model, 0)
    exact, trained = (signed_gaps(each, prompts, groups) for each in (oracle, model))
    assert exact.abs().mean() < 1.5 * (trained - exact).abs().mean()

    def sample(*lengths):
        sampler.sample([random_tokens(n, seed=n).tolist() for n in lengths], 3, Sampling(3, frozenset()), 0)

    sample(2100, 2901)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **found: compiled.append(found["repr"])
    )
    sample(1111, 5003)
    assert compiled == []


def test_environments_are_heard_during_a_long_prefill_and_no_turn_is_read_twice(triton_device, monkeypatch):
    monkeypatch.setattr(runner, "ROWS_WORTH_TILES", 8)
    monkeypatch.setattr(runner, "PAIRS_WORTH_TILES", 0)
    forms, sampling = forms_of(monkeypatch), Sampling(3, frozenset())
    prompt, heard, turns = random_tokens(20).tolist(), [], []

    class TwoTurns:
        def exchange(self, answers):
            heard.append(len(forms))
            turns.extend(rollout for _, rollout in answers)
            if len(heard) == 1 or (answers and len(turns) == 1):
                return [Question(0, prompt + ([*turns[0].tokens, 5] if turns else []), sampling, 0)]
            return None if answers else []

        def take_ended(self):
            return []

    EmbeddedSampler(build("qwen3_moe", triton_device)).converse(TwoTurns(), 1, 32)
    assert heard[:2] == [0, 1] and heard[2] > 2
    assert [form.has_tiles for form in forms] == [True] + [False] * (len(forms) - 1)
    prompts, oracle = [prompt, prompt + turns[0].tokens + [5]], build("qwen3_moe", "cpu")
    oracle.kernels = Kernels(oracle.kernels.needs._replace(has_triton=False))
    assert gaps(oracle, prompts, [[turn] for turn in turns]).max() < 5e-5


@pytest.mark.parametrize(
    ("lengths", "steps"), [([20, 20, 20, 9], [16, 15]), ([33], [33]), ([20, 21], [41]), ([100], [64, 36])]
)
def test_a_step_outgrows_its_graph_only_for_twice_as_much_prefill(lengths, steps):
    scheduler = Scheduler(Pages(100), 4, 64, quick_rows=16)
    scheduler.waiting.extend(Progress(Request([n] * n, Sampling(1, frozenset()), 0), 0) for n in lengths)
    assert [scheduler.schedule().rows for _ in range(len(steps) + 1)] == [*steps, 0]


def test_large_steps_take_only_memory_that_the_cache_can_spare(monkeypatch):
    model = build("qwen3_moe", "cpu")
    model.kernels = Kernels(model.kernels.needs._replace(has_triton=True))
    engine, found = Engine(model, EngineSettings(seats=1)), []
    # At 512 bytes a token the longer sample needs 34 MB, and a row of a step works in 2.5 KB.
    for free, longest in ((1e9, 2**16), (1e8, 2**10), (7.2e7, 2**16)):
        monkeypatch.setattr("nibble.sampling.engine.core.free_bytes", lambda _, free=free: free)
        with engine.open(longest, pages=1):
            found.append(engine.scheduler.most_rows)
    assert found == [8192, 1024, 512]


@pytest.mark.gpu
def test_offloaded_experts_take_a_long_prompt_in_one_step(monkeypatch):
    config, prompts = (
        CONFIGS["qwen3_moe"] | {"max_position_embeddings": 2**14},
        [random_tokens(9000).tolist()],
    )
    samplers = [
        EmbeddedSampler(made_up(config, "experts", device="cuda", fused=True, offload=x, offload_lora=x))
        for x in (True, False)
    ]
    forms = forms_of(monkeypatch)
    [[offloaded]], [[resident]] = (each.sample(prompts, 1, Sampling(5, frozenset()), 0) for each in samplers)
    assert [form.rows for form in forms if form.rows > 16] == [9008, 8192, 1024]
    assert offloaded.tokens == resident.tokens and offloaded.logprobs == pytest.approx(
        resident.logprobs, abs=1e-4
    )


def test_rows_are_grouped_by_the_prefix_that_saves_the_most(monkeypatch):
    monkeypatch.setattr(prefixes, "SHORTEST", 32)
    monkeypatch.setattr(prefixes, "LEAST_SAVED", 240)
    monkeypatch.setattr(prefixes, "STRIDE", 16)
    system, scheduler = [1] * 32, Scheduler(Pages(100), 8, 1024)
    long, other, short = system + [2] * 100, system + [3] * 50, [4] * 30
    prompts = [long, other, short, long, system + [5] * 9, short, other, system + [6] * 9]
    with_progress = [Request(prompt, Sampling(2, frozenset()), 0) for prompt in prompts]
    scheduler.waiting.extend(Progress(request, 0) for request in with_progress)
    groups = prefixes.Prefixes().of(scheduler.schedule().decodes)
    assert sorted((sorted(rows), length) for rows, length in groups) == [
        ([0, 3], 128),
        ([1, 6], 80),
        ([4, 7], 32),
    ]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "glm", "deepseek_v4"])
def test_an_fp8_cache_is_smaller_and_stays_near_the_trainer(name):
    device, prompts = "cuda" if torch.cuda.is_available() else "cpu", [random_tokens(30).tolist()]
    model, held = build(name, device), {}
    for kind in ("auto", "fp8"):
        with (engine := Engine(model, EngineSettings(cache_dtype=kind))).open(60, pages=5, sequences=1):
            held[kind] = {key: store.nbytes for key, store in engine.runner.cache.stores.items()}
    assert held["fp8"] == {key: size // 4 if key[1] == "keys" else size for key, size in held["auto"].items()}
    sampler = EmbeddedSampler(model, settings=EngineSettings(cache_dtype="fp8"))
    found = gaps(model, prompts, sampler.sample(prompts, 2, Sampling(8, frozenset()), 0)).mean()
    assert 1e-5 < found < 2e-3


def test_the_caches_limit_holds_four_times_the_tokens_of_fp32():
    model = build("qwen3_moe", "cpu")
    counts = []
    for kind in ("auto", "fp8"):
        with (engine := Engine(model, EngineSettings(cache_dtype=kind, cache_gb=1e-3))).open(60, pages=10**4):
            assert 0.98e6 < sum(store[1:].nbytes for store in engine.runner.cache.stores.values()) <= 1e6
            counts.append(engine.scheduler.pages.count)
    assert counts[1] // 4 == counts[0]
