"""The fused step's plan against the CPU's allocator. Every tensor is made, and no kernel is run."""

import json
import math
from dataclasses import replace

import pytest
import torch
from tiny_families import FAMILIES, SIZES

from nibble.data.template import Example
from nibble.memory import fit
from nibble.memory.allocator import metered
from nibble.memory.lone_rank import StandIn, absent_peers
from nibble.memory.planner import plan
from nibble.memory.setup import read_setup
from nibble.model.language_model import LanguageModel
from nibble.ops.experts import reference
from nibble.train.budget import Budget
from nibble.train.optimizer import Optimizer
from nibble.train.passes import summed
from nibble.train.prompt_sharing import group_batches
from nibble.train.settings import SftSettings
from nibble.train.sft.loop import mean_loss

pytest.importorskip("triton")

from nibble.ops.linear import frozen

EIGHT_RANKS = ("model.parallel={tp: 4, ep: 4, etp: 2}", "lora.experts=shared-outer")


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    for module in ("memory.setup", "model.language_model"):
        monkeypatch.setattr(f"nibble.{module}.runs_triton", lambda _: True)
    monkeypatch.setattr("triton.JITFunction.run", lambda *_, **__: None)
    monkeypatch.setattr(
        frozen, "multiply_groups", lambda x, w, _, transpose: x.new_empty(len(x), w.shape[2 - transpose])
    )


@pytest.fixture
def qwen(tmp_path):
    config = SIZES | FAMILIES["qwen3_moe"] | {"mlp_only_layers": [], "num_hidden_layers": 4, "head_dim": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("model", "overrides", "passes"),
    [
        ("qwen", (), 1),
        ("qwen", ("model.recompute=true",), 1),
        ("qwen", ("lora.targets=[all-linear,lm_head,embed_tokens]",), 1),
        ("small", (), 1),
        ("small", (*EIGHT_RANKS, "model.recompute=true"), 1),
        ("small", (*EIGHT_RANKS, "model.recompute=true"), 4),
    ],
)
def test_the_plan_of_a_micro_batch_is_within_10_percent_of_the_allocator(
    request, monkeypatch, model, overrides, passes
):
    settings = SftSettings.load(None, ["lora.rank=8", "model={device: cpu, fused: true}", *overrides])
    setup = replace(read_setup(request.getfixturevalue(model), settings, 509), device="cpu", stored_bytes=4)
    own, architecture = setup.micro_batch.own_tokens, setup.architecture
    sizes = setup.ranks, architecture.experts.topk, architecture.hidden
    monkeypatch.setattr(reference, "ROW_VALUES_A_PASS", own * math.prod(sizes) // passes)
    assert own == passes * reference.tokens_a_pass(*sizes)
    with absent_peers(setup.ranks):
        built = LanguageModel(StandIn(setup), setup.architecture, settings.model, settings.lora)
        for held in built.trainable.values():
            held.parameter.grad = torch.zeros_like(held.parameter)
        examples = [Example([n], [7] * setup.tokens) for n in range(built.ranks.dp)]
        with metered("cpu") as meter, meter.stretch() as reading:
            mean_loss(built, examples, 1)
    planned = plan(setup)
    assert planned.activations + planned.buffers == pytest.approx(reading.peak, rel=0.1)


@pytest.mark.parametrize("recompute", ["false", "true"])
@pytest.mark.parametrize(("prefix", "own"), [(256, 512), (1024, 128)])
def test_the_plan_of_a_shared_prompt_covers_what_the_allocator_holds(qwen, recompute, prefix, own):
    """It errs upwards, since it counts a follower's attention as if it had the prompt's projections too."""
    overrides = ["lora.rank=8", f"model={{device: cpu, fused: true, recompute: {recompute}}}"]
    settings = SftSettings.load(None, overrides)
    setup = replace(read_setup(qwen, settings, prefix + own), device="cpu", stored_bytes=4)
    built = LanguageModel(StandIn(setup), setup.architecture, settings.model, settings.lora)
    examples = [Example([7] * (prefix + 1), [n] * own) for n in range(3)]
    batches = group_batches(built, [examples], own, Budget(Optimizer(built, settings)))
    for held in built.trainable.values():
        held.parameter.grad = torch.zeros_like(held.parameter)
    with metered("cpu") as meter, meter.stretch() as reading:
        summed(built, batches, lambda batch: batch.score(entropy=False).logprobs.sum())
    both = fit.with_prefix_shared(setup, replace(setup, tokens=own, prefix=prefix), math.inf)
    planned = max(each.activations + each.buffers for each in map(plan, both))
    assert batches[1].sharing and reading.peak < planned < 1.4 * reading.peak
