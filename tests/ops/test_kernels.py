"""Each kernel of a decoding step, and the convolution in training, against its eager twin.

Triton's interpreter runs these too.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from nibble.model.contexts.kernel_step import KernelStep
from nibble.model.contexts.pages import EagerStep
from nibble.nvfp4.factors import Factors
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.choose import Operations
from nibble.ops.experts import reference as experts
from nibble.ops.recur.waves import TreeRecurrence
from nibble.ops.rope.reference import angles_at, rope
from nibble.ops.route.reference import Routing, route
from nibble.ops.sample import runs
from nibble.ops.sample.reference import sample
from nibble.ops.tree import TokenTree
from nibble.sampling.engine.cache import Cache

pytest.importorskip("triton")

from nibble.ops.add_norm.fused import of_few_rows
from nibble.ops.attend import paged
from nibble.ops.experts import decoding_kernels
from nibble.ops.gated_norm import fused as fused_gates
from nibble.ops.gated_norm import reference as plain_gates
from nibble.ops.linear import unpacked
from nibble.ops.recur import decoding as recurrent
from nibble.ops.rope import decoding as rows
from nibble.ops.route import fused as routing
from nibble.ops.sample import fused as logits


def both_steps(cache, rows_4B, runs_3B, blocks):
    inputs = Operations(), SimpleNamespace(gather=lambda x: x), cache, rows_4B, runs_3B
    return EagerStep(*inputs, blocks=blocks), KernelStep(*inputs)


@pytest.fixture
def normal(triton_device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=triton_device)


def test_adding_and_norming(normal):
    x, added, weight = normal(2, 48), normal(2, 48), normal(48)
    expected = x + 0.7 * added, functional.rms_norm(x + 0.7 * added, (48,), weight, 0.1)
    torch.testing.assert_close(of_few_rows(x, added, 0.7, Norm.of(weight, 0.1)), expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [6, 2])
def test_rotating_slices_with_and_without_a_norm(normal, interleaved, pairs):
    heads, gains = [normal(2, 3, 20)[..., 8:], normal(2, 1, 12)], [normal(12), normal(12)]
    angles, norms = angles_at(normal(2), normal(pairs), 1.3), [Norm.of(each, 0.1) for each in gains]
    for options in ({}, {"norms": norms}, {"start": 12 - 2 * pairs, "norms": norms * interleaved}):
        torch.testing.assert_close(
            *(form(heads, angles, interleaved, **options) for form in (rows.rope, rope))
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize(("size", "pairs", "interleaved"), [(16, 8, False), (12, 2, False), (12, 6, True)])
def test_rotated_keys_go_to_the_cache_beside_their_values(normal, dtype, size, pairs, interleaved):
    q, k, v = normal(3, 38, size).split((20, 9, 9), 1)
    v[0, 0, 0], is_fp8 = 1e4, dtype.itemsize == 1
    rotation = (
        angles_at(normal(3), normal(pairs), 1.3),
        interleaved,
        [Norm.of(normal(size), 0.1) for _ in "qk"],
    )
    stores, slots = q.new_zeros(2, 5, 18 * size).to(dtype), torch.tensor([4, 0, 2], device=q.device)
    found, expected = (torch.tensor([store.data_ptr()], device=q.device) for store in stores)
    queries, keys = rope((q, k), *rotation)
    paged.write(expected, slots, keys.flatten(1), v.flatten(1), fp8=is_fp8)
    torch.testing.assert_close(rows.rope_into_cache(q, k, v, *rotation, found, slots, is_fp8), queries)
    torch.testing.assert_close(*stores.float())
    assert stores[0].float()[4, 9 * size] == (448 if is_fp8 else 1e4)


@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_the_gated_norm_and_its_gradients(normal, is_sigmoid):
    inputs, grad = (normal(30, 3, 24).requires_grad_(), normal(30, 72).requires_grad_()), normal(30, 72)
    norm = Norm.of(normal(24), 0.1, is_centred=is_sigmoid)
    found, expected = (
        (out := form.gated_norm(*inputs, norm, is_sigmoid), *torch.autograd.grad(out, inputs, grad))
        for form in (fused_gates, plain_gates)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("count", "widths"), [(3, [48, 16, 32]), (20, [32]), (50, [512, 40]), (140, [512, 64])]
)
def test_multiplying_by_several_unpacked_weights_at_once(normal, count, widths):
    x, weights = normal(count, 512).bfloat16(), [normal(width, 512).bfloat16() for width in widths]
    assert unpacked.suits(x[:3], weights) and not unpacked.suits(x[:3], [weights[0].float()])
    expected = [x.float() @ weight.float().T for weight in weights]
    torch.testing.assert_close(unpacked.multiply(x, weights, torch.float32), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("rank", "adapted"), [(8, (True, True, True)), (70, (False, True, False))])
@pytest.mark.parametrize(
    ("count", "first", "width"),
    [(5, 40, 320), (50, 520, 320), (130, 520, 320), (5, 40, 1024), (20, 520, 512)],
)
def test_unpacked_weights_of_any_shape_take_their_loras_along(
    normal, monkeypatch, rank, adapted, count, first, width
):
    x, weights = (
        normal(count, width).bfloat16(),
        [normal(height, width).bfloat16() for height in (first, 16, 6)],
    )
    if not x.is_cuda:  # So that the interpreter takes the tiles whose warps share out the depth.
        monkeypatch.setattr(unpacked, "capability", lambda _: (9, 0))
        monkeypatch.setattr(unpacked, "multiprocessors", lambda _: 132)
    loras = [
        Factors(normal(rank, width).bfloat16(), normal(len(weight), rank).bfloat16(), rank**-0.5)
        if has
        else None
        for weight, has in zip(weights, adapted, strict=True)
    ]
    for found, weight, lora in zip(
        unpacked.multiply(x, weights, torch.float32, loras), weights, loras, strict=True
    ):
        whole = weight.float() + (lora.scale * lora.b.float() @ lora.a.float() if lora else 0)
        # The narrow rows are rounded to bf16, and the interpreter rounds them down.
        torch.testing.assert_close(
            found, x.float() @ whole.T, rtol=0, atol=(0.5 if lora else 2e-4) * width / 320
        )


@pytest.mark.parametrize(("count", "groups", "chosen"), [(256, 8, 4), (18, 3, 2), (12, 6, 2)])
def test_choosing_within_the_best_groups_or_as_a_sampler_did(normal, count, groups, chosen):
    shape = Routing(count, 4, scoring="sigmoid", scaling=2.5, groups=groups, groups_chosen=chosen)
    inputs = normal(9, 8), normal(count, 8) / 3, normal(count) / 4 - 1, shape
    expected, free = route(*inputs), route(*inputs[:3], replace(shape, groups=1, groups_chosen=1))
    assert not expected[0].equal(free[0])
    torch.testing.assert_close(routing.route(*inputs), expected)
    torch.testing.assert_close(routing.route(*inputs, free[0].long().repeat(1, 2)[:, :4]), free)


@pytest.mark.parametrize(("scoring", "normalized"), [("softmax", False), ("sigmoid", True)])
def test_choosing_sorting_and_combining_on_a_rank_with_some_experts(normal, scoring, normalized):
    shape, held = Routing(6, 3, scoring=scoring, normalized=normalized, scaling=2.5), range(2, 4)
    x, weight, bias = normal(3, 8), normal(6, 8), normal(6) if scoring == "sigmoid" else None
    live = torch.tensor([True, False, True], device=x.device)
    chosen, mixing = route(x, weight, bias, shape, None, live)
    torch.testing.assert_close(routing.route(x, weight, bias, shape, None, live), (chosen, mixing))
    (order, ends), (our_order, our_ends, zeros) = (
        experts.sort(chosen, held),
        decoding_kernels.sort(chosen, held),
    )
    assert (
        ends[-1] > 0 and our_ends.equal(ends) and our_order[: ends[-1]].tolist() == order[: ends[-1]].tolist()
    )
    assert sorted(our_order.tolist()) == list(range(9)) and zeros.tolist() == [0] * 9
    y = normal(9, 40).index_fill_(0, order[ends[-1] :], torch.nan)
    torch.testing.assert_close(
        decoding_kernels.combine(y, chosen, mixing, held), experts.combine(y, chosen, mixing, held)
    )


def test_choosing_among_negative_and_tied_ratings_takes_the_first_of_the_best(triton_device):
    ratings = [[-3.0, -1.0, -2.0, -1.0, -9.0], [-0.0, 0.0, 2.0, -1e-30, 1e-30]]
    chosen, _ = routing.choose(torch.tensor(ratings, device=triton_device), None, None, Routing(5, 4))
    assert chosen.tolist() == [[1, 3, 2, 0], [2, 4, 0, 1]]


@pytest.mark.parametrize(
    ("layout", "heads", "programs", "topk", "window"),
    [
        (CacheLayout(2, 12, 12, 24), 6, 0, 0, None),
        (CacheLayout(2, 12, 12, 24), 2, 0, 0, 7),
        (CacheLayout(1, 32, 24), 3, 2, 20, None),
    ],
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attending_over_scattered_slots(
    normal, monkeypatch, layout, heads, programs, topk, window, has_sinks
):
    monkeypatch.setattr(paged, "PROGRAMS_A_MULTIPROCESSOR", programs)  # With 0, no row is split.
    monkeypatch.setattr(paged, "TILE_BYTES", 2048)
    layouts, device = {(0, "keys"): layout, (0, "index"): CacheLayout(1, 8)}, normal(1).device
    architecture = SimpleNamespace(cache=lambda *_: layouts, state=lambda _: {})
    model = SimpleNamespace(
        modules=tuple,
        stage=SimpleNamespace(own=lambda stores: stores),
        architecture=architecture,
        dtype=torch.float32,
        ranks=SimpleNamespace(tp=1, device=device),
    )
    (cache := Cache(model, batch_slots=2, longest=48)).allocate(pages=6)
    cache.slots_SL[1:] = 1 + torch.randperm(96, device=device).view(2, 48)
    seats, positions = torch.tensor([[2, 1], [40, 3]], device=device)
    places = torch.stack((seats, seats, positions, cache.slots_SL[seats, positions].long()))
    q, new, index_q, say = (
        normal(2, heads, layout.key_size),
        normal(2, layout.width),
        normal(2, 20, 8),
        normal(2, 20),
    )
    earlier, results = {key: normal(*store.shape) for key, store in cache.stores.items()}, []
    sinks = 3 * normal(heads) if has_sinks else None
    for step in both_steps(cache, places, None, [(2, 1)]):
        for key, store in cache.stores.items():
            store.copy_(earlier[key])
        step._write(0, "keys", new[:, :20], new[:, 20:])
        if topk:
            step.select(0, index_q, new[:, :8], say, topk)
        results.append(step._attend(0, q, 0.3, Mask(window, 0), sinks))
    torch.testing.assert_close(*results)


def test_a_delta_net_from_no_state_from_a_shared_one_and_in_place(normal, monkeypatch):
    monkeypatch.setattr(recurrent, "VALUES_A_PROGRAM", 8)
    monkeypatch.setattr(recurrent, "CHANNELS_A_PROGRAM", 32)
    shapes, device = {(0, "tail"): (3, 36), (0, "matrix"): (2, 6, 12)}, normal(1).device
    architecture = SimpleNamespace(cache=lambda *_: {}, state=lambda _: shapes)
    model = SimpleNamespace(
        modules=tuple,
        stage=SimpleNamespace(own=lambda stores: stores),
        architecture=architecture,
        dtype=torch.float32,
        ranks=SimpleNamespace(tp=1, device=device),
    )
    (cache := Cache(model, batch_slots=5, longest=8)).allocate(pages=1, states=6)
    # Three rows draw, two prompts are read, and one row pads.
    runs = [(1, 0, 1), (1, 0, 2), (1, 3, 3), (2, 4, 4), (0, -1, 0), (4, -1, 5), *[(0, -1, 0)] * 4]
    places = (
        torch.zeros(4, 10, dtype=torch.int64, device=device),
        torch.tensor(runs, device=device).T.contiguous(),
    )
    x, weight, decay, rate = normal(10, 36), normal(36, 4), -normal(10, 2).abs(), normal(10, 2).sigmoid()
    earlier, results = {key: normal(*store.shape) for key, store in cache.stores.items()}, []
    for step in both_steps(cache, *places, [(3, 1), (1, 2), (1, 4), (1, 1)]):
        for key, store in cache.stores.items():
            store.copy_(earlier[key])[5] = torch.nan
        q, k, v = (mixed := step.convolve(0, x, weight)).split((6, 6, 24), 1)
        out = step.recur(0, q.unsqueeze(1), k.unsqueeze(1), v.unflatten(1, (2, 12)), decay, rate)
        assert out.isfinite().all()
        results.append((mixed[:9], out[:9], *(store.clone() for store in cache.stores.values())))
    torch.testing.assert_close(*results)


def test_drawing_at_the_ends_of_luck_greedily_and_where_a_whole_run_is_cut(normal):
    values, temperatures = 2 * normal(8, 40, 128), normal(8).exp().double()
    values[:, [0, 3, 39]] = torch.finfo(values.dtype).min
    summary = runs.summarize(values, temperatures.float().unsqueeze(1))
    torch.testing.assert_close(logits.summarize(values, temperatures.float()), summary)
    luck = normal(8).double().sigmoid()
    luck[0], luck[1], temperatures[1], temperatures[2] = 0, 1, 3, 0
    found, expected = (kind.choose(values, *summary, luck, temperatures) for kind in (logits, runs))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, of probes that are NaN.
def test_the_cutoff_keeps_what_a_sort_does_with_each_row_s_own_settings(normal, monkeypatch, dtype):
    monkeypatch.setattr("nibble.ops.score.cutoff.COLUMNS", 256)
    values = (
        2 * normal(9, 300) + torch.tensor([0, -30, 30] * 3).to(normal(1))[:, None]
    )  # In bf16, with many ties.
    values[3, ::2], values[6] = -torch.inf, values[6].round().clamp_max(0)
    settings = [
        (1, 0, 1, 0),
        (0.7, 5, 1, 0),
        (1.3, 300, 0.8, 0),
        (1, 9, 0.6, 0),
        (1, 300, 1e-9, 0),
        (2, 0, 1, 0.1),
    ]
    settings += [(1, 3, 1, 0), (0.5, 40, 0.99, 0.02), (1, 0, 1, 1)]
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float64, device=values.device).T
    inputs = values.to(dtype), runs.divisor(temperature), top_k, top_p, 300, min_p
    expected = runs.kept(*inputs)
    assert logits.kept(*inputs).equal(expected) and expected[0].all() and not expected[1:].all(1).any()


def test_an_odd_vocabulary_is_sampled_by_the_kernels_too(normal, monkeypatch):
    monkeypatch.setattr(logits, "MOST_RUNS", 8)
    values, luck = 2 * normal(4, 101), normal(4).double().sigmoid()
    luck[0], ones = 1, torch.ones_like(luck)
    assert logits.in_runs(values).shape == (4, 7, 16)
    found, expected = (sample(values, luck, ones, ones, ones, 0, by_runs=kind) for kind in (logits, runs))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("taps", [2, 4])
def test_convolving_over_a_tree_in_training(normal, taps):
    tree = TokenTree([[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7], [1, 2, 8, 9], [1, 3], [2, 1]])
    x, weight, weights = normal(len(tree), 5).requires_grad_(), normal(5, taps), normal(len(tree), 5)
    found = TreeRecurrence(tree, x.device, ["recur"]).convolve(x, weight)
    assert found.grad_fn.name() == "ConvolveBackward"
    expected = TreeRecurrence(tree, x.device, ["recur", "convolve"]).convolve(x, weight)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, weights)) for y in (found, expected)))
