"""The engine on a tiny GLM-5.2, whose cache has latents and the indexer's keys, against transformers."""

import random
from itertools import product

import pytest
import torch
from tiny_models import adapted, random_tokens
from transformers import AutoModelForCausalLM

from nibble.errors import Refusal
from nibble.model.load import load_model
from nibble.model.settings import ModelSettings
from nibble.sampling import Sampling
from nibble.sampling.engine import core, sizes
from nibble.sampling.engine.core import Engine
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.settings import EngineSettings

STOPS = frozenset(range(0, 320, 40))


def finish(engine, requests):
    drawn = {}
    for request in requests:
        engine.submit(request)
    while engine.busy:
        drawn.update(engine.step())
    return [drawn[request] for request in requests]


@pytest.mark.parametrize(
    ("family", "seed"), [*product(["glm", "qwen3_next"], range(4)), ("mistral", 1), ("gemma4_text", 3)]
)
def test_sharing_and_preemption_leave_the_logprobs_of_transformers_and_each_seeds_tokens(
    glm, tiny, monkeypatch, family, seed
):
    folder = glm if family == "glm" else tiny(family)
    chance, model = random.Random(seed), load_model(folder, settings=ModelSettings(device="cpu"))
    stem = random_tokens(24, seed=seed).tolist()
    prompts = [stem[: chance.choice([1, 9, 17, 24])] for _ in range(10)]
    requests = [
        Request(
            prompt,
            Sampling(chance.randint(20, 36), chance.choice([STOPS, frozenset()]), chance.choice([0.7, 1])),
            n,
        )
        for n, prompt in enumerate(prompts)
    ]
    with (roomy := Engine(model, EngineSettings())).open(64, pages=100):
        expected = finish(roomy, requests[::-1])[::-1]
    monkeypatch.setattr(sizes, "ROWS_TO_READ_PROMPTS", 11)
    tight = Engine(model, EngineSettings(seats=4))
    tight.looks_ahead = seed % 2 == 1
    with tight.open(64, pages=5, sequences=1 + seed):
        for store in tight.runner.cache.stores.values():
            store.fill_(torch.nan)
        found = finish(tight, requests)
        assert tight.scheduler.preemptions
        requests.append(Request([*prompts[-1], *found[-1].tokens[:30], 5, 6], Sampling(5, frozenset()), 0))
        found += finish(tight, requests[-1:])

    assert [rollout.tokens for rollout in found[:-1]] == [rollout.tokens for rollout in expected]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for request, rollout in zip(requests, found, strict=True):
        logits = reference(torch.tensor([[*request.tokens, *rollout.tokens[:-1]]])).logits[0]
        logprobs = (logits[len(request.tokens) - 1 :] / request.sampling.temperature).log_softmax(-1)
        theirs = logprobs[range(len(logprobs)), rollout.tokens]
        torch.testing.assert_close(torch.tensor(rollout.logprobs), theirs, atol=5e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_the_kept_routes_are_transformers_through_sharing_and_preemption(tiny, monkeypatch, family):
    monkeypatch.setattr(core, "can_replay", lambda _: True)  # In fp32, so that no tie falls otherwise.
    monkeypatch.setattr(sizes, "ROWS_TO_READ_PROMPTS", 11)
    model, stem = load_model(tiny(family), settings=ModelSettings(device="cpu")), random_tokens(24).tolist()
    requests = [
        Request(stem[:length], Sampling(30 + n, STOPS if n % 3 == 2 else frozenset()), n)
        for n, length in enumerate([9, 9, 1, 17, 17, 24, 24])
    ]
    engine = Engine(model, EngineSettings(seats=4))
    engine.looks_ahead = True
    engine.keep_routes()
    with engine.open(64, pages=5):
        found = finish(engine, requests)
        assert engine.scheduler.preemptions
    reference = AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.float32)
    for request, rollout in zip(requests, found, strict=True):
        ids = torch.tensor([[*request.tokens, *rollout.tokens[:-1]]])
        logits = torch.stack(reference(ids, output_router_logits=True).router_logits, 1)
        theirs = logits.topk(model.architecture.experts.topk).indices.sort().values
        ours = torch.from_numpy(rollout.routes[:, sorted(model.architecture.experts.layers)]).sort().values
        assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("scratch_gb", [0, 1])
def test_an_update_reaches_the_sampler_when_it_is_published_and_no_page_survives_it(glm, scratch_gb):
    model, arguments = adapted(glm), ([random_tokens(40).tolist()], 2, Sampling(4, frozenset()), 0)
    sampler = EmbeddedSampler(model, scratch_gb)
    before = sampler.sample(*arguments)
    for held in model.trainable.values():
        held.parameter.data.mul_(2)
    assert sampler.sample(*arguments) == before
    sampler.publish(7)
    [after] = sampler.sample(*arguments)
    [fresh] = EmbeddedSampler(model, scratch_gb).sample(*arguments)
    assert [r.logprobs for r in after] == [r.logprobs for r in fresh] != [r.logprobs for r in before[0]]
    assert {r.version for r in after} == {7}
    assert not sampler.engine.runner.cache.stores
    with sampler.engine.open(8, 4), pytest.raises(RuntimeError, match="outlive the adapter"):
        sampler.publish(8)


def test_a_request_that_can_never_fit_is_refused_with_the_sizes(glm):
    model = adapted(glm)
    # A token has 3 latents of 16 + 8 and 2 index keys of 16, in fp32: 416 bytes, or 6,656 a page.
    sampler = EmbeddedSampler(model, settings=EngineSettings(cache_gb=4 * 6656e-9 + 1e-9))
    assert len(sampler.sample([[5] * 9], 3, Sampling(40, frozenset()), 0)[0][2].tokens) == 40
    with pytest.raises(Refusal, match=r"up to 50 tokens.* 3.33e-05 GB.*cache_gb is 2.66e-05.* 48 tokens"):
        sampler.sample([[5] * 9], 3, Sampling(41, frozenset()), 0)
    with pytest.raises(Refusal, match=r"1,000,000,000,001 tokens.*the free memory"):
        EmbeddedSampler(model).sample([[5]], 1, Sampling(10**12, frozenset()), 0)
    with sampler.engine.open(20, 4), pytest.raises(Refusal, match=r"9 prompt tokens and max_tokens=13 pass"):
        sampler.engine.submit(Request([5] * 9, Sampling(13, frozenset()), 0))
    for prompt in ([], [320], [-1]):
        with pytest.raises(Refusal, match="empty or has a token outside"):
            sampler.sample([prompt], 1, Sampling(1, frozenset()), 0)


def test_recurrent_states_count_against_the_caches_limit(tiny):
    model = load_model(tiny("qwen3_next"), settings=ModelSettings(device="cpu"))
    state = 2 * (3 * 96 + 4 * 8 * 16) * 4  # Two delta nets, each with a tail and four heads' matrices.
    with (engine := Engine(model, EngineSettings(cache_gb=1e-4))).open(32, pages=100):
        held = sum(store.nbytes for store in engine.runner.cache.stores.values())
        assert 9e4 < held < 1.01e5 and 3 < engine.scheduler.states.count < 1e5 / state
    with pytest.raises(Refusal, match=f"needs a cache of {(3 * state + 3 * 4096) / 1e9:.3g} GB"):
        Engine(model, EngineSettings(cache_gb=2e-5)).open(32, pages=100).__enter__()


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_sample_fits_a_cache_that_holds_only_its_windows(tiny, monkeypatch, family):
    monkeypatch.setattr(sizes, "ROWS_TO_READ_PROMPTS", 16)
    model = load_model(tiny(family), settings=ModelSettings(device="cpu"))
    whole = 15 * sizes.page_bytes(model.architecture, 1, 256, 4)  # 240 tokens in every layer.
    engine = Engine(model, EngineSettings(seats=2, cache_gb=0.8 * whole / 1e9))
    requests = [Request(random_tokens(200).tolist(), Sampling(40, frozenset()), seed) for seed in range(2)]
    with engine.open(239, pages=100):
        assert sum(store[1:].nbytes for store in engine.runner.cache.stores.values()) <= 0.8 * whole
        for store in engine.runner.cache.stores.values():
            store.fill_(torch.nan)
        found = finish(engine, requests)
    reference = AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.float32)
    for request, rollout in zip(requests, found, strict=True):
        logits = reference(torch.tensor([[*request.tokens, *rollout.tokens[:-1]]])).logits[0, 199:]
        theirs = logits.log_softmax(-1)[range(40), rollout.tokens]
        torch.testing.assert_close(torch.tensor(rollout.logprobs), theirs, atol=5e-5, rtol=0)
