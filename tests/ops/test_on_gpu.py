"""The fused step on a card, in bf16, at the widths of Qwen3-30B-A3B and of one rank of GLM-5.2."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from made_up_models import forking, made_up, scores_and_gradients
from tiny_models import random_tokens, relative_error

from nibble.data.template import Example
from nibble.memory import profiler
from nibble.memory.allocator import metered
from nibble.memory.planner import plan
from nibble.memory.setup import SHAPES, read_setup
from nibble.ops.tree import TokenTree
from nibble.train.settings import SftSettings
from nibble.train.sft.loop import mean_loss

pytestmark = pytest.mark.gpu
CARD = "cuda"
MLP = {"targets": ("gate_proj", "up_proj", "down_proj"), "dtype": "bf16"}
GLM_RANK = {"num_attention_heads": 16, "n_routed_experts": 64, "moe_intermediate_size": 1024}
GLM_RANK |= {"first_k_dense_replace": 1, "intermediate_size": 3072}
# Changes to the config, what is packed, and the LoRA.
MODELS = {
    "qwen3-30b": ({}, "experts", MLP | {"rank": 16, "alpha": 4}),
    "gemma4-26b": ({}, "experts", MLP | {"rank": 16, "alpha": 4}),
    "glm52": (GLM_RANK, "all", MLP | {"rank": 64, "alpha": 16, "experts": "shared-outer"}),
}
ODD = {"hidden_size": 2880, "moe_intermediate_size": 704, "num_experts": 64}
OPTIONS = {
    "qwen3-30b, odd widths and every target": (
        ODD,
        "experts",
        MLP | {"rank": 16, "alpha": 4, "targets": ("all-linear", "lm_head", "embed_tokens")},
    ),
    "qwen3-30b, rank 200": ({"num_experts": 64}, "experts", MLP | {"rank": 200, "alpha": 14}),
}
LENGTH = 2300  # So that the longest sequence is beyond GLM's `index_topk`.
each_model = pytest.mark.parametrize("name", MODELS)


def built(name, **settings):
    changes, pack, lora = (MODELS | OPTIONS)[name]
    config = json.loads((SHAPES / name.partition(",")[0] / "config.json").read_text()) | changes
    config |= {"num_hidden_layers": 2, "vocab_size": 9000}
    return made_up(config, pack, lora, CARD, **{"device": CARD, "dtype": "bf16", "fused": True, **settings})


@pytest.mark.parametrize(("name", "entropy"), [*product(MODELS, (True, False)), *product(OPTIONS, [True])])
def test_it_is_as_near_to_fp32_as_the_eager_step_is(name, entropy):
    """Routes are given, since rounding would flip a few. They are skewed, and leave some experts no token."""
    draw = np.random.default_rng(0)
    routes = np.argsort(draw.gumbel(size=(LENGTH, 2, 60)) + np.linspace(0, 6, 60))[..., -8:]
    examples = [replace(e, routes=routes[: len(e.prompt) + len(e.completion) - 1]) for e in forking(LENGTH)]
    exact, eager, fused = (
        scores_and_gradients(built(name, **settings), examples, with_entropy=entropy)
        for settings in ({"fused": False, "dtype": "fp32"}, {"fused": False}, {"recomputed_layers": 1})
    )
    errors = {key: [relative_error(side[key], exact[key]) for side in (fused, eager)] for key in exact}
    assert {key: pair for key, pair in errors.items() if not pair[0] < 1.5 * pair[1] + 1e-3} == {}


@each_model
def test_it_repeats_itself_with_recompute_and_without(name):
    """A race in a kernel shows here."""
    models = [built(name, deterministic=True, recomputed_layers=layers) for layers in (0, 2)]
    found = []
    for model in models * 3:
        model.zero_grad()
        mean_loss(model, forking(LENGTH), 10**6)
        found.append(torch.cat([held.parameter.grad.flatten() for held in model.trainable.values()]))
    assert found[0].isfinite().all() and all(other.equal(found[0]) for other in found[1:])


@each_model
def test_the_host_never_waits_and_backward_can_go_twice(name):
    model, tree = built(name, recomputed_layers=1), TokenTree([random_tokens(LENGTH).tolist()])
    tokens, context = torch.from_numpy(tree.tokens).to(CARD), model.context(tree)
    parameters = [held.parameter for held in model.trainable.values()]

    def gradients():
        hidden = model(context)[:LENGTH]
        loss = sum(model.score(hidden, tokens, entropy=each).logprobs.sum() for each in (True, False))
        return [torch.autograd.grad(loss, parameters, retain_graph=again) for again in (True, False)]

    gradients()
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = gradients()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(one.equal(other) for one, other in zip(first, second, strict=True))


@each_model
def test_new_lengths_compile_no_attention_and_memory_is_linear_in_them(name, monkeypatch):
    model, peaks = built(name), {}

    def train(length):
        with metered(CARD) as meter, meter.stretch() as reading:
            mean_loss(model, [Example([5], random_tokens(length).tolist())], 10**6)
        peaks[length] = reading.peak

    for length in (300, LENGTH):  # GLM has a mask with a choice of keys, and one without.
        train(length)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda *, fn, **_: compiled.append(fn.name))
    for length in (3, 1000, 4096, 8192, 16384):
        train(length)
    assert not {"attend_tree", "query_gradients", "key_gradients"} & set(compiled)
    assert peaks[16384] - peaks[8192] < 2.2 * (peaks[8192] - peaks[4096])


@pytest.mark.parametrize(
    ("name", "pack", "layers", "overrides"),
    [
        ("qwen3-30b", "experts", 6, ["lora.rank=16"]),
        ("qwen3-30b", "experts", 6, ["lora.rank=16", "model.recompute=true"]),
        ("gemma4-26b", "experts", 6, ["lora.rank=16"]),
        ("glm52", "all", 5, ["lora.experts=shared-outer", "model.parallel={tp: 4, ep: 4, etp: 2}"]),
    ],
)
def test_the_plan_is_within_5_percent_of_the_allocator(name, pack, layers, overrides):
    settings = SftSettings.load(None, ["model.fused=true", *overrides])
    setup = read_setup(name, settings, 4096, layers).repacked(pack)
    reading, _ = profiler.measure(setup).steps["balanced"]
    assert plan(setup).peak == pytest.approx(reading.peak, rel=0.05)
