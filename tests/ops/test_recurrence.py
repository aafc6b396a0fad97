"""The delta rule over a tree, against transformers' token-by-token rule over each sequence by itself."""

import inspect
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tiny_models import relative_error
from torch.nn import functional
from transformers.models.qwen3_next import modeling_qwen3_next

from nibble.model.parallel.ranks import Ranks
from nibble.model.part import Weight
from nibble.ops.recur.reference import TOKENS_A_CHUNK
from nibble.ops.recur.waves import TreeRecurrence, waves
from nibble.ops.tree import TokenTree

# Without the wrapper, which on a GPU would give flash-linear-attention's kernels.
token_by_token = inspect.unwrap(modeling_qwen3_next.torch_recurrent_gated_delta_rule)


def forked(seed, longest):
    chance = random.Random(seed)
    sequences = [chance.choices(range(3), k=longest)]
    for _ in range(6):
        start = chance.choice(sequences)[: chance.randrange(longest)]
        sequences.append(start + chance.choices(range(3), k=chance.randint(not start, longest // 2)))
    return TokenTree(sequences)


def check(tree, size, device="cpu", dtype=torch.float32, tolerance=1e-5, slow=("recur",)):
    torch.manual_seed(0)
    q, k, v = (torch.randn(len(tree), heads, size) for heads in (2, 2, 4))
    decay, rate = -torch.rand(len(tree), 4) * torch.tensor([0.01, 0.3, 2, 50]), torch.rand(len(tree), 4)
    inputs = [x.requires_grad_() for x in (q, k, v, decay, rate)]
    moved = [x.to(device, torch.float32 if x is decay else dtype) for x in inputs]
    out = TreeRecurrence(tree, torch.device(device), slow).recur(*moved).float().cpu()
    found = torch.cat([out[path] for path in tree.paths])
    by_value_head = q.repeat_interleave(2, 1), k.repeat_interleave(2, 1), v, decay, rate
    expected = torch.cat(
        [
            token_by_token(*(x[path][None] for x in by_value_head), use_qk_l2norm_in_kernel=True)[0][0]
            for path in tree.paths
        ]
    )
    weights = torch.randn_like(found)
    ours, theirs = ((y, *torch.autograd.grad(y, inputs, weights)) for y in (found, expected))
    assert max(map(relative_error, ours, theirs)) < tolerance


def test_a_wave_holds_the_runs_with_equally_many_above_them():
    tree = TokenTree([[1, 2, 3, 4, 5], [1, 2, 3, 6], [1, 2], [7]])
    assert [tuple(wave) for wave in waves(tree, longest=2)] == [
        ([range(2), range(6, 7)], [0, 0]),
        ([range(2, 3)], [0]),
        ([range(3, 5), range(5, 6)], [0, 0]),
    ]


@pytest.mark.parametrize(("seed", "chunk"), [(0, 1), (1, 4), (2, 7), (3, 64)])
def test_results_and_gradients_over_a_tree_are_those_of_each_sequence_alone(monkeypatch, seed, chunk):
    monkeypatch.setitem(TOKENS_A_CHUNK, "cpu", chunk)
    check(forked(seed, 20), 8)


def test_the_convolution_sees_a_tokens_ancestors_and_nothing_before_its_root():
    tree = forked(0, 12)
    x, weight = torch.randn(len(tree), 5), torch.randn(5, 4)
    found = TreeRecurrence(tree, torch.device("cpu"), ("recur", "convolve")).convolve(x, weight)
    for path in tree.paths:
        expected = functional.conv1d(functional.pad(x[path].T, (3, 0)), weight[:, None], groups=5).T
        torch.testing.assert_close(found[path], expected)


@pytest.mark.parametrize(
    ("tree", "size"),
    [(forked(1, 12), 8), (TokenTree([[1] * 64, [2] * 130, [3]]), 72)],
    ids=["forked", "one wave"],
)
def test_the_kernels_give_each_sequence_its_own_results_and_gradients(triton_device, tree, size):
    check(tree, size, triton_device, tolerance=1e-5 if str(triton_device) == "cpu" else 1e-2, slow=())


def test_the_kernels_go_on_from_a_state_and_pass_back_the_gradients_of_the_last_ones(triton_device):
    torch.manual_seed(0)
    tree = TokenTree([[1] * 5 + [2] * 4, [1] * 5 + [3] * 4])
    inputs = [torch.randn(1, 2, 8, 16), *(torch.randn(13, 1, 8) for _ in "qk"), torch.randn(13, 2, 16)]
    inputs = [x.to(triton_device).requires_grad_() for x in (*inputs, -torch.rand(13, 2), torch.rand(13, 2))]

    def results(slow):
        out, last = TreeRecurrence(tree, torch.device(triton_device), slow).go_on(*inputs)
        return out, last, *torch.autograd.grad(out.square().sum() + last.sin().sum(), inputs)

    tolerance = 1e-5 if str(triton_device) == "cpu" else 1e-2
    assert max(map(relative_error, results(()), results(("recur",)))) < tolerance


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tree", [forked(1, 20), TokenTree([[1, 2, 3], [2, 1]])], ids=["forked", "one wave"])
def test_waves_of_kimis_rule_reach_flash_linear_attention_in_a_form_that_it_accepts(monkeypatch, tree):
    """Its own function checks the arguments. Its reference form then stands in for its kernels."""
    chunk = pytest.importorskip("fla.ops.kda.chunk")
    from fla.ops.kda.naive import naive_recurrent_kda

    def apply(*arguments):
        given = inspect.signature(chunk.ChunkKDAFunction.forward).bind(None, *arguments).arguments
        assert given["use_qk_l2norm_in_kernel"] and given["output_final_state"] and not given["state_v_first"]
        named = {name: given[name] for name in ("v", "g", "beta")}
        named |= {name: functional.normalize(given[name], dim=-1) for name in "qk"}
        runs = [
            naive_recurrent_kda(
                **{name: x[:, slice(*given["cu_seqlens"][n : n + 2])] for name, x in named.items()},
                scale=given["scale"],
                initial_state=state[None],
                output_final_state=True,
            )
            for n, state in enumerate(given["initial_state"])
        ]
        return torch.cat([out for out, _ in runs], 1), torch.cat([state for _, state in runs])

    monkeypatch.setattr(chunk.ChunkKDAFunction, "apply", apply)
    torch.manual_seed(0)
    inputs = *torch.randn(3, len(tree), 2, 8), -torch.rand(len(tree), 2, 8), torch.rand(len(tree), 2)
    found, expected = (TreeRecurrence(tree, torch.device("cpu"), x).recur(*inputs) for x in ((), ("recur",)))
    assert relative_error(found, expected) < 1e-5


def test_a_rank_reads_its_part_of_each_section_from_a_stored_state(tmp_path):
    second_of_two = SimpleNamespace(size=lambda: 2, rank=lambda: 1)
    ranks = Ranks(torch.device("cpu"), SimpleNamespace(tp=second_of_two, dp=second_of_two, pp=second_of_two))
    shard = ranks.shard(Weight((8, 1), 0, sections=(2, 2, 4)))
    save_file({"b": (whole := torch.arange(8.0).view(8, 1))}, tmp_path / "state")
    with safe_open(tmp_path / "state", "pt") as stored:
        assert (
            shard.cut(stored.get_slice("b")).tolist() == whole[shard.index].tolist() == [[1], [3], [6], [7]]
        )


@pytest.mark.gpu
def test_on_a_gpu_in_bf16():
    check(forked(0, 300), 128, "cuda", torch.bfloat16, 2e-2, slow=())
