"""The fused step against the eager one on a CPU. Triton's interpreter runs these too."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import fused_on_cpu
import made_up_models
import numpy as np
import pytest
import torch
from made_up_models import CONFIGS, forking, made_up, scores_and_gradients, worst_error
from tiny_models import logits_of, random_tokens, relative_error

from nibble.model.recompute import Savings
from nibble.ops.score.truncation import Truncation
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.train.batches import micro_batches

pytest.importorskip("triton")

from nibble.nvfp4.kernels.dispatch import multiply
from nibble.ops.attend import sizes
from nibble.ops.experts import lora, permutation, reference, tiles
from nibble.ops.linear import frozen
from nibble.ops.linear import reference as products
from nibble.ops.score import fused as scores
from nibble.ops.score import logits

MLP = ("gate_proj", "up_proj", "down_proj")
slow = pytest.mark.slow
only_interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="for the interpreter")


@pytest.fixture
def device(triton_device, monkeypatch):
    if triton_device == "cuda":
        yield triton_device
        return
    fused_on_cpu.stand_in(monkeypatch)
    monkeypatch.setattr(lora, "SLICES", 2)
    torch.use_deterministic_algorithms(
        True
    )  # It fills new tensors with NaN, so no unwritten row goes unseen.
    yield triton_device
    torch.use_deterministic_algorithms(False)


def error_of(device, config, pack=None, adapter=None, examples=None, **settings):
    """A card's blocks are larger, and so is its tree."""
    examples = examples or forking(12 if device == "cpu" else 120)
    expected = scores_and_gradients(made_up(config, pack, adapter), examples)
    model = made_up(config, pack, adapter, device=device, fused=True, **settings)
    assert model.kernels.slow.keys() <= {"recur", "attend"}  # Some heads are too narrow for the kernels.
    return worst_error(scores_and_gradients(model, examples), expected)


def test_grouped_queries_and_experts_with_a_lora_each(device):
    config = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 1, "mlp_only_layers": [], "num_experts": 5}
    assert error_of(device, config, "experts") < 1e-4


@slow
def test_a_delta_net_and_experts_in_tiles(device):
    config = CONFIGS["qwen3_5_moe_text"] | {"num_hidden_layers": 2}
    config["layer_types"] = ["linear_attention", "full_attention"]
    examples = forking(9 if device == "cpu" else 120)
    expected = scores_and_gradients(made_up(config, "experts"), examples)
    model = made_up(config, "experts", device=device, fused=True)
    model.recompute_plan = lambda _: Savings(2, 12 if device == "cpu" else 128, 1)
    assert worst_error(scores_and_gradients(model, examples), expected) < 1e-4


def test_sparse_attention_and_experts_that_share_factors_with_a_layer_recomputed(device):
    config = CONFIGS["glm_moe_dsa"] | {"index_n_heads": 16, "index_topk": 8 if device == "cpu" else 32}
    assert error_of(device, config, "all", {"experts": "shared-outer"}, recomputed_layers=1) < 1e-4


@pytest.mark.parametrize(
    "activation",
    [reference.GEGLU, reference.Activation(1.702, limit=0.5, shift=1.0)],
    ids=["GeGLU", "clamped"],
)
def test_another_activation(device, monkeypatch, activation):
    config, read = CONFIGS["llama"] | {"num_hidden_layers": 1}, made_up_models.read_architecture
    usual = scores_and_gradients(made_up(config), forking(12))
    monkeypatch.setattr(
        made_up_models, "read_architecture", lambda x: replace(read(x), activation=activation)
    )
    assert worst_error(scores_and_gradients(made_up(config), forking(12)), usual) > 0.01
    assert error_of(device, config) < 1e-4


def test_a_loss_without_entropy_makes_each_chunk_of_logits_once(device, monkeypatch):
    config, examples = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 1, "mlp_only_layers": [0]}, forking(12)
    expected = scores_and_gradients(made_up(config), examples, with_entropy=False)
    model, chunks, output = made_up(config, device=device, fused=True), [], frozen.output

    def counted(projection, x, *ends):
        chunks.extend([len(x)] * (projection is model.lm_head))
        return output(projection, x, *ends)

    monkeypatch.setattr(frozen, "output", counted)
    monkeypatch.setattr(scores, "LOGITS_A_CHUNK", 320 * 7)
    assert worst_error(scores_and_gradients(model, examples, with_entropy=False), expected) < 1e-4
    assert len(chunks) > 1 and sum(chunks) == len(micro_batches(model, examples, 10**6)[0].targets)


@pytest.mark.parametrize("targets", [("lm_head",), ("lm_head", "embed_tokens")], ids=" and ".join)
def test_a_lora_on_the_head_and_the_embedding(device, monkeypatch, targets):
    monkeypatch.setattr(scores, "LOGITS_A_CHUNK", 320 * 7)
    config = CONFIGS["granite"] | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    assert error_of(device, config, None, {"targets": targets}) < 1e-4


@pytest.mark.parametrize("with_entropy", [False, True])
def test_capped_logits(device, monkeypatch, with_entropy):
    config, read = CONFIGS["granite"] | {"num_hidden_layers": 1}, made_up_models.read_architecture
    usual = scores_and_gradients(made_up(config), forking(12), with_entropy=with_entropy)
    monkeypatch.setattr(made_up_models, "read_architecture", lambda x: replace(read(x), logit_cap=0.9))
    expected, found = (
        scores_and_gradients(model, forking(12), with_entropy=with_entropy)
        for model in (made_up(config), made_up(config, device=device, fused=True))
    )
    assert worst_error(found, expected) < 1e-4 and worst_error(usual, expected) > 0.01


@slow
def test_decoding_over_a_windows_own_pages_and_an_earlier_layers_keys(device):
    config, prompt = CONFIGS["gemma4_text"], random_tokens(18).tolist()
    sampler = EmbeddedSampler(made_up(config, device=device), 0)
    [group] = sampler.sample([prompt], 2, Sampling(2, frozenset()), 0)
    assert sampler.engine.runner.cache.windowed == {(0, "keys")}
    for rollout in group:
        logits = logits_of(made_up(config), [prompt + rollout.tokens])[0, 17:-1]
        expected = logits.log_softmax(-1)[range(2), rollout.tokens]
        torch.testing.assert_close(torch.tensor(rollout.logprobs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("truncation", "cap"), [(Truncation(9, 0.3), 0.0), (Truncation(0, 0.9, 0.3), 2.0)], ids=str
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, of probes that are NaN.
def test_truncated_scores_and_their_gradients(device, monkeypatch, truncation, cap):
    monkeypatch.setattr(scores, "LOGITS_A_CHUNK", 320 * 4)
    results = []
    for settings in ({"device": device, "fused": True}, {}):
        model = made_up(
            CONFIGS["llama"] | {"num_hidden_layers": 1},
            None,
            {"targets": ("lm_head", "down_proj")},
            **settings,
        )
        model.head = model.head._replace(cap=cap, scale=1.5)
        results.append(scores_and_gradients(model, forking(4), truncation=truncation))
    assert worst_error(*results) < 1e-4 and results[1]["kept"].max() < -0.01


@pytest.mark.parametrize("experts", ["each", "shared-outer"])
def test_a_rank_of_several_tiles(device, experts):
    config = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 1, "mlp_only_layers": [], "num_experts": 3}
    adapter = {"rank": 136, "alpha": 40, "experts": experts} | (
        {} if experts == "each" else {"targets": MLP[1:]}
    )
    assert error_of(device, config, "experts", adapter) < 1e-4


@slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_family(device, monkeypatch, name):
    if device == "cpu" and name in ("qwen4", "qwen4_moe"):
        pytest.skip("qwen4_exp takes all their kernels, and the interpreter is slow")
    if device == "cpu":  # They are the same in every family, and the interpreter is slow.
        monkeypatch.setattr("nibble.ops.experts.projections.linears", products.linears)
    config = CONFIGS[name] | ({"index_topk": 32} if device == "cuda" else {})
    assert error_of(device, config, "all", recomputed_layers=1) < 1e-4


@slow
@pytest.mark.parametrize(
    "adapter",
    [
        {"targets": MLP[:1]},
        {"targets": MLP[1:2]},
        {"targets": MLP[2:]},
        {"targets": ("q_proj",)},
        {"rank": 40},
    ],
    ids=str,
)
def test_a_lora_on_some_projections_or_of_a_larger_rank(device, adapter):
    assert error_of(device, CONFIGS["qwen3_moe"], None, adapter) < 1e-4


@slow
@pytest.mark.parametrize(
    ("adapter", "kinds"),
    [
        ({"experts": "shared-outer"}, {(2, 2, True), (1, 1, True), (2, 2, False)}),
        ({"targets": MLP[1:]}, {(2, 0, True), (1, 1, True), (2, 0, False)}),
    ],
    ids=["all", "no gate"],
)
def test_an_update_that_a_frozen_product_takes_in_is_added_once(device, monkeypatch, adapter, kinds):
    """Only Hopper's kernel does that, at large widths. Separate products stand in for it here."""
    taken = set()

    def at_once(x, weights, ends, transpose, updates=()):
        taken.add((len(weights), len(updates), transpose))
        inputs = [x] * len(weights) if transpose else x
        y = torch.stack([multiply(*pair, ends, transpose) for pair in zip(inputs, weights, strict=True)])
        bounds = list(pairwise([0, y.shape[1]] if ends is None else [0, *ends.tolist()]))
        for term, (narrow, factor) in zip(y, updates, strict=False):
            for (start, end), matrix in zip(bounds, factor.expand(len(bounds), -1, -1), strict=True):
                term[start:end] += narrow[start:end] @ (matrix.T if transpose else matrix)
        return y if transpose else y.sum(0)

    monkeypatch.setattr(frozen, "multiply_at_once", at_once)
    assert error_of(device, CONFIGS["glm4_moe"], "all", adapter, recomputed_layers=1, backend="triton") < 1e-4
    assert taken == kinds


@slow
def test_rows_and_columns_that_take_several_tiles_and_chunks(device, monkeypatch):
    small = [(tiles, "EXPERT_ROWS"), (tiles, "DENSE_ROWS"), (tiles, "MOST_COLUMNS"), (lora, "GRADIENT_ROWS")]
    for module, name in [*small, (permutation, "CHOICES_A_PASS"), (sizes, "INDEX_SCORES_A_CHUNK")]:
        monkeypatch.setattr(module, name, 16)
    monkeypatch.setattr(lora, "GRADIENT_COLUMNS", 32)
    monkeypatch.setattr(lora, "SPREAD_COLUMNS", 16)
    monkeypatch.setattr(lora, "EXPANDED_COLUMNS", 48)
    monkeypatch.setattr(logits, "COLUMNS", 128)
    monkeypatch.setattr(scores, "LOGITS_A_CHUNK", 320 * 7)
    monkeypatch.setattr(reference, "ROW_VALUES_A_PASS", 2**13)
    config = CONFIGS["glm_moe_dsa"] | {"moe_intermediate_size": 40, "index_topk": 12}
    assert error_of(device, config, examples=forking(36)) < 1e-4


@slow
def test_factors_are_rounded_to_bf16_as_in_the_eager_step(device):
    """Only the scores are compared, since the eager step rounds the factors' gradients too."""
    config, examples = CONFIGS["qwen3_moe"], forking(12)
    exact, rounded, fused = (
        scores_and_gradients(made_up(config, None, {"dtype": dtype, "targets": MLP}, **settings), examples)[
            "logprobs"
        ]
        for dtype, settings in (("fp32", {}), ("bf16", {}), ("bf16", {"device": device, "fused": True}))
    )
    assert relative_error(fused, rounded) < relative_error(exact, rounded) / 20


@slow
def test_a_sampler_s_routes_are_replayed(device):
    def routed(example):
        length = len(example.prompt) + len(example.completion) - 1
        return replace(example, routes=np.arange(length * 6).reshape(-1, 2, 3) * 5 % 8)

    assert error_of(device, CONFIGS["qwen3_moe"], examples=list(map(routed, forking(12)))) < 1e-4


@slow
def test_a_choice_of_keys_that_outgrows_its_bits_goes_a_chunk_at_a_time(device, monkeypatch):
    monkeypatch.setattr("nibble.ops.attend.fused.attend", None)
    assert error_of(device, CONFIGS["glm_moe_dsa"] | {"index_topk": 2}, examples=forking(40)) < 1e-4


def test_a_rank_leaves_out_the_choices_of_other_ranks(triton_device):
    chosen = torch.tensor([[3, 0], [2, 3], [5, 1], [4, 2]], dtype=torch.int32, device=triton_device)
    order = permutation.sort(chosen, range(2, 4))
    assert (order.ends_E.tolist(), order.choices_P[:4].tolist()) == ([2, 4], [2, 7, 0, 3])
    assert order.rows_NK.tolist() == [[2, -1], [0, 3], [-1, -1], [-1, 1]]
    rows = torch.tensor([1, 10, 100, 1000, *[torch.nan] * 4], device=triton_device)[:, None]
    assert permutation.combine(rows, order).flatten().tolist() == [100, 1001, 0, 10]


@slow
@only_interpreted
def test_ranks_that_divide_tokens_heads_experts_and_data_give_one_process_s_gradients():
    command = [sys.executable, Path(__file__).with_name("ranks_worker.py")]
    assert float(subprocess.check_output(command, timeout=900)) < 1e-4
