"""The kernels for many rows, against attention and the recurrences written out in fp64.

Triton's interpreter runs the small cases, and a GPU real sizes too.
"""

import pytest
import torch
from tiny_models import relative_error

from nibble.ops.attend.sizes import CacheLayout

pytest.importorskip("triton")

from nibble.ops.attend import paged, paged_latent, paged_tiles
from nibble.ops.recur import prefill as chunks

SMALL = [(CacheLayout(2, 12, 12, 24), 6), (CacheLayout(1, 32, 24, is_fp8=True), 2)]
REAL = [
    (CacheLayout(4, 128, 128, 512), 32),
    (CacheLayout(2, 256, 256, 512), 16),
    (CacheLayout(8, 64, 64, 512), 56),
    (CacheLayout(1, 576, 512), 16),
    (CacheLayout(4, 128, 128, 512, is_fp8=True), 32),
    (CacheLayout(2, 512, 512, 1024), 16),
    (CacheLayout(2, 32, 32, 64), 4),
    (CacheLayout(2, 256, 256, 512, is_fp8=True), 16),
    (CacheLayout(1, 576, 512, is_fp8=True), 16),
]
CASES = [(*case, torch.float32) for case in SMALL]
CASES += [pytest.param(*case, torch.bfloat16, marks=pytest.mark.gpu) for case in REAL]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 6e-3}


class Paged:
    """Three sequences in scattered slots. Any slot that no row should read holds NaN."""

    def __init__(self, layout, heads, dtype, device, longest):
        torch.manual_seed(0)
        self.layout, self.heads, self.dtype, self.device = layout, heads, dtype, device
        self.slots_SL = torch.randperm(4 * longest, device=device).view(4, longest).int()
        self.values = torch.randn(4 * longest, layout.width, device=device).to(dtype)
        if layout.is_fp8:  # Away from the subnormal numbers, which the interpreter gets wrong.
            self.values = (self.values + self.values.sign() / 16).to(torch.float8_e4m3fn)
        self.store = torch.full_like(self.values, torch.nan)
        self.keys = torch.tensor([self.store.data_ptr()], device=device), layout, self.slots_SL

    def numbers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def queries(self, count):
        return torch.randn(count, self.heads, self.layout.key_size, device=self.device).to(self.dtype)

    def expected(self, q_BHK, batch_slots, starts, lengths, scale, sinks_H):
        (heads, key_size, value_size, values_at), results = self.layout[:4], []
        for q_HK, batch_slot, start, length in zip(q_BHK, batch_slots, starts, lengths, strict=True):
            slots_L = self.slots_SL[batch_slot, start:length].long()
            self.store.view(torch.uint8)[slots_L] = entries_LX = self.values.view(torch.uint8)[slots_L]
            entries_LX = entries_LX.view(self.values.dtype)
            k_LGK = entries_LX[:, : heads * key_size].double().view(-1, heads, key_size)
            v_LGV = (
                entries_LX[:, values_at : values_at + heads * value_size].double().view(-1, heads, value_size)
            )
            scores_GSL = q_HK.double().view(heads, -1, key_size) @ k_LGK.permute(1, 2, 0) * scale
            if sinks_H is not None:
                scores_GSL = torch.cat((scores_GSL, sinks_H.view(heads, -1, 1)), 2)
            results.append(
                (scores_GSL.softmax(2)[..., : length - start] @ v_LGV.transpose(0, 1)).flatten(0, 1)
            )
        return torch.stack(results)


@pytest.mark.parametrize(("layout", "heads", "dtype"), CASES)
@pytest.mark.parametrize("has_window", [False, True])
def test_prompts_that_meet_in_a_tile_see_only_their_own_keys(triton_device, layout, heads, dtype, has_window):
    unit = 1 if dtype == torch.float32 else 13
    cache, window = Paged(layout, heads, dtype, triton_device, 64 * unit), 41 * unit if has_window else 2**20
    runs = {2: range(52 * unit, 61 * unit), 1: range(7 * unit), 3: range(33 * unit, 33 * unit + 1)}
    batch_slots, lengths = zip(*((slot, at + 1) for slot, run in runs.items() for at in run), strict=True)
    starts, q = [max(length - window, 0) for length in lengths], cache.queries(2 + len(lengths))
    sinks, scale = (
        3 * torch.randn(heads, device=triton_device) if has_window else None,
        2 * layout.key_size**-0.5,
    )
    expected = cache.expected(q[2:], batch_slots, starts, lengths, scale, sinks)
    out = q.new_full((len(q), heads, layout.value_size), 7)
    rows = cache.numbers([-1, -1, *batch_slots]), cache.numbers([9, 9, *lengths]).long()
    starts_B = cache.numbers([0, 0, *starts]) if has_window else None
    paged_tiles.prefill(q, *cache.keys, *rows, scale, sinks, starts_B, out)
    assert relative_error(out[2:], expected) < TOLERANCE[dtype] and (out[:2] == 7).all()


@pytest.mark.parametrize(("layout", "heads", "dtype"), CASES)
def test_a_groups_prefix_is_read_through_one_of_its_batch_slots(triton_device, layout, heads, dtype):
    unit = 1 if dtype == torch.float32 else 13
    cache = Paged(layout, heads, dtype, triton_device, 64 * unit)
    batch_slots, lengths, shared = [3, 2, 1], [50 * unit, 9 * unit, 37 * unit + 1], 37 * unit
    cache.slots_SL[3, :shared] = cache.slots_SL[1, :shared]
    q, sinks, scale = (
        cache.queries(3),
        3 * torch.randn(heads, device=triton_device),
        2 * layout.key_size**-0.5,
    )
    expected = cache.expected(q, batch_slots, [0] * 3, lengths, scale, sinks)
    cache.slots_SL[3, :shared] = cache.slots_SL[0, :shared]  # These hold NaN.
    rows = cache.numbers(batch_slots).long(), cache.numbers(lengths).long()
    starts, groups = cache.numbers([shared, 0, shared]), cache.numbers([[2, 0, 1], [1, 1, -1]])
    found = paged.attend(q, *cache.keys, *rows, scale, sinks, None, starts, groups)
    assert relative_error(found, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((9, 21, 4, 8), torch.float32),
        pytest.param((700, 1900, 64, 128), torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_latents_that_are_expanded_in_stretches_give_the_whole_attention(
    triton_device, monkeypatch, sizes, dtype
):
    monkeypatch.setattr(paged_latent, "KEYS_IN_STEPS_OF", 4)
    torch.manual_seed(0)
    (count, length, rotary, size), rank, slots = sizes, 16, torch.randperm(sizes[1], device=triton_device)
    shapes = (count, 2, size + rotary), (length, rank + rotary), (rank, 4 * size)
    q, store, up = (torch.randn(shape, device=triton_device).to(dtype) for shape in shapes)
    out, scale = q.new_empty(count, 2, size), size**-0.5 / 2
    paged_latent.attend(q, slots, lambda some: store[some], lambda x: x @ up, rank, scale, out)
    k, v = (store[slots, :rank] @ up).double().view(length, 2, -1).chunk(2, 2)
    scores = torch.einsum("qhk,lhk->hql", q[..., :size].double(), k)
    scores += torch.einsum("qhr,lr->hql", q[..., size:].double(), store[slots, rank:].double())
    scores += torch.full_like(scores, -torch.inf).triu(length - count + 1)
    assert (
        relative_error(out, torch.einsum("hql,lhv->qhv", (scale * scores).softmax(2), v)) < TOLERANCE[dtype]
    )


def test_fp8_is_written_to_the_nearest_and_never_overflows(triton_device):
    store = torch.zeros(3, 6, device=triton_device).to(torch.float8_e4m3fn)
    entries = torch.tensor([[1e4, -449, 1.1, 0.3, -17.5, 0]], device=triton_device)
    address, slots = torch.tensor([[store.data_ptr()], [1]], device=triton_device)
    paged.write(address, slots, *entries.split((4, 2), 1), fp8=True)
    assert store.float().tolist() == [[0] * 6, [448, -448, 1.125, 0.3125, -18, 0], [0] * 6]


@pytest.mark.parametrize(
    ("size", "lengths", "dtype"),
    [(12, (3, 21, 1), torch.float32), pytest.param(128, (70, 700, 1), torch.bfloat16, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("has_rates", [True, False])
def test_a_recurrence_in_chunks_is_that_of_single_tokens(
    triton_device, monkeypatch, size, lengths, dtype, has_rates
):
    monkeypatch.setattr(chunks, "RUNS_AT_ONCE", 2)
    torch.manual_seed(0)
    count = 2 + sum(lengths)
    q, k, v = torch.randn(count, 4, size, device=triton_device).to(dtype).split((1, 1, 2), 1)
    k += k[:1].clone()  # Keys that resemble each other make the chunk's system hard.
    decay, rate = torch.rand(2, count, 2, device=triton_device) * torch.tensor([[[-0.1]], [[1.0]]]).to(
        k.device
    )
    store = torch.randn(5, 2, size, size, device=triton_device)
    runs, states, expected, first = torch.zeros(3, count, dtype=torch.int64), store.double(), [], 1
    for length, source, target in zip(lengths, (0, -1, 3), (1, 2, 3), strict=True):
        runs[:, first], state = torch.tensor([length, source, target]), states[source] * (source >= 0)
        for row in range(first, first := first + length):
            query, key, value = q[row].double(), k[row].double(), v[row].double()
            state = state * decay[row].exp().view(2, 1, 1)
            if has_rates:
                query, key = query / query.norm() * size**-0.5, key / key.norm()
                value = (value - (key @ state).squeeze(1)) * rate[row].view(2, 1)
            state = state + key.T * value.unsqueeze(1)
            expected.append((query @ state).squeeze(1))
        states[target] = state
    runs, out = runs.to(triton_device), v.new_zeros(v.shape)
    address, firsts = torch.tensor([store.data_ptr()], device=triton_device), chunks.longest_first(runs[0])
    chunks.recur(q, k, v, decay, rate if has_rates else None, address, runs, firsts, out)
    assert relative_error(out[1:-1], torch.stack(expected)) < 2 * TOLERANCE[dtype] and not out[[0, -1]].any()
    assert relative_error(store, states) < TOLERANCE[dtype]
