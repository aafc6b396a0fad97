"""The product for decoding, with all that is folded into it, against fp64."""

import pytest
import torch
from torch.nn import functional

from nibble.nvfp4 import dequantize_reference
from nibble.nvfp4.factors import Factors

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from nibble.nvfp4.kernels import few_rows
from nibble.nvfp4.kernels.shrink import shrink

TILINGS = [
    few_rows.Tiling(tokens, 4, chunk, 2, blocks)
    for tokens in (8, 16, 32)
    for chunk, blocks in ((128, 5), (256, 3))
] + [few_rows.Tiling(8, 4, 512, 2, 2), few_rows.Tiling(32, 8, 256, 2, 2)]
TILINGS += [few_rows.Tiling(8, 4, 512, 1, 4)]
COUNTS = [3, 0, 70, 1, 0, 8, 9, 17, 32, *[0, 2] * 14]


def factors(experts, rank, shape, device, shared=""):
    a = torch.randn(1 if shared == "a" else experts, rank, shape[1], device=device) / shape[1] ** 0.5
    b = torch.randn(1 if shared == "b" else experts, shape[0], rank, device=device) / rank**0.5
    return Factors(a.bfloat16(), b.bfloat16(), 0.5)


def exact(x, packed, lora, counts):
    weights = dequantize_reference(packed, torch.float32).double().view(-1, *packed.shape[-2:])
    weights = weights + lora.scale * lora.b.double() @ lora.a.double() if lora else weights
    return torch.cat([rows.double() @ w.T for rows, w in zip(x.split(counts), weights, strict=True)])


def assert_close(y, expected, tolerance=6e-3):
    assert ((y - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize("card", [(8, 0), (10, 0)])
def test_it_compiles_for_other_cards(card):
    macros = {
        "IN": 224,
        "SCALE_STRIDE": 16,
        "OUT": 48,
        "EXPERTS": 40,
        "GATED": 1,
        "RANK": 6,
        "GATHER": 2,
        "SCATTER": 0,
        "SHRUNK_AS_X": 0,
        "BIASED": 1,
        "HANDS_OVER": 1,
        "NEXT_RANK": 6,
        "TAKES_OVER": 1,
        "ACTIVATION": "1.702f,0.0f,7.0f,1.0f",
    }
    assert few_rows.compile_for(
        card, few_rows.Tiling(8, 4, 128, 2, 3, 1 + (card > (9, 0))), **macros
    ).startswith(b"\x7fELF")


def test_shrinking_gathers_its_rows_and_takes_each_experts_factor(triton_device):
    x, order = torch.randn(11, 300, device=triton_device), torch.randperm(22, device=triton_device).int()
    loras = [Factors(torch.randn(3, 20, 300, device=triton_device), None, 0.5) for _ in range(2)]
    found = shrink(x, loras, torch.tensor([19, 19, 22], device=triton_device).int(), order, 2, 16)
    for shrunk, lora in zip(found, loras, strict=True):
        rows = x[order // 2].split([19, 0, 3])
        assert_close(
            shrunk, torch.cat([0.5 * part @ a.T for part, a in zip(rows, lora.a, strict=True)]), 1e-5
        )


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS, ids=str)
def test_every_tiling_matches_and_repeats_itself(random_packed, tiling):
    packed, ends = (
        random_packed((len(COUNTS), 208, 1536), "cuda"),
        torch.tensor(COUNTS).cumsum(0).int().cuda(),
    )
    x = torch.randn(sum(COUNTS), 1536, device="cuda").bfloat16()
    y = few_rows.multiply(x, [packed], ends, tiling)
    assert_close(y, exact(x, packed, None, COUNTS))
    assert all(few_rows.multiply(x, [packed], ends, tiling).equal(y) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [32, 352, 704, 1856, 2880])
def test_a_last_chunk_that_is_not_full_reads_nothing_of_the_next_row(random_packed, width):
    packed, ends = (
        random_packed((len(COUNTS), 80, width), "cuda"),
        torch.tensor(COUNTS).cumsum(0).int().cuda(),
    )
    x, lora = (
        torch.randn(sum(COUNTS), width, device="cuda").bfloat16(),
        factors(len(COUNTS), 8, (80, width), "cuda"),
    )
    x[1] = torch.nan
    rows, expected = [0, *range(2, len(x))], exact(x, packed, lora, COUNTS)
    for load in (4, 32):
        y = few_rows.multiply(x, [packed], ends, few_rows.choose(load, packed), [lora])
        assert_close(y[rows], expected[rows])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rank", "shared", "tiling"), [(16, "", TILINGS[0]), (64, "a", TILINGS[5]), (6, "b", TILINGS[1])]
)
def test_gathering_gating_lora_and_scattering(random_packed, rank, shared, tiling):
    shape, ends = (len(COUNTS), 80, 768), torch.tensor(COUNTS).cumsum(0).int().cuda()
    gate = random_packed(shape, "cuda")
    up = type(gate)(gate.codes.flip(1), gate.block_scales.flip(0), gate.tensor_scale.flip(0))
    loras = [factors(len(COUNTS), rank, shape[1:], "cuda", shared) for _ in range(2)]
    order = torch.randperm(sum(COUNTS), device="cuda").int()
    x = torch.randn(sum(COUNTS), 768, device="cuda").bfloat16()
    for pair in (loras, [None, loras[1]]):
        first, second = (exact(x[order // 4], *given, COUNTS) for given in zip((gate, up), pair, strict=True))
        assert_close(
            few_rows.multiply(x, [gate, up], ends, tiling, pair, order, 4),
            functional.silu(first) * second,
            1e-2,
        )
    assert_close(
        few_rows.multiply(x, [gate], ends, tiling, loras[:1], order)[order], exact(x, gate, loras[0], COUNTS)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rank", "shared", "tiling", "width"),
    [
        (8, "b", TILINGS[1], 768),
        (70, "", TILINGS[7], 512),
        (16, "", TILINGS[4], 352),
        (6, "a", TILINGS[2], 96),
        (0, "", TILINGS[4], 768),
    ],
)
def test_the_down_projection_takes_each_tile_over_only_when_it_is_whole(
    random_packed, rank, shared, tiling, width
):
    """The inputs alternate, so rows that were read too early would be those of the run before."""
    experts, ends = len(COUNTS), torch.tensor(COUNTS).cumsum(0).int().cuda()
    up, last = random_packed((experts, width, 4096), "cuda"), random_packed((experts, 208, width), "cuda")
    lora = factors(experts, rank, (208, width), "cuda", shared) if rank else None
    order, runs = torch.randperm(sum(COUNTS), device="cuda").int(), []
    inputs = torch.randn(2, sum(COUNTS), 4096, device="cuda").bfloat16()
    for number in range(200):
        down = few_rows.Down(last, tiling, lora, None, torch.zeros_like(order))
        runs.append(
            few_rows.multiply(inputs[number % 2], [up] * 2, ends, tiling, [None] * 2, order, 4, down=down)
        )
    for number, x in enumerate(inputs):
        inner = few_rows.multiply(x, [up] * 2, ends, tiling, [None] * 2, order, 4)
        assert_close(runs[number][order], exact(inner, last, lora, COUNTS))
        assert all(y.equal(runs[number]) for y in runs[number::2])


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS[::3], ids=str)
def test_each_experts_bias_is_added_before_the_activation(random_packed, tiling):
    packed, counts = random_packed((len(COUNTS), 80, 1024), "cuda"), torch.tensor(COUNTS, device="cuda")
    x, ends = torch.randn(sum(COUNTS), 1024, device="cuda").bfloat16(), counts.cumsum(0).int()
    plain = exact(x, packed, None, COUNTS)
    biases = list((torch.randn(2, len(COUNTS), 80, device="cuda") * plain.std()).bfloat16())
    first, second = (plain + bias.repeat_interleave(counts, 0) for bias in biases)
    assert_close(few_rows.multiply(x, [packed], ends, tiling, biases=biases[:1]), first)
    gated = few_rows.multiply(x, [packed] * 2, ends, tiling, [None] * 2, biases=biases)
    assert_close(gated, functional.silu(first) * second, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "shape"),
    [(1, (48, 6144)), (16, (576, 1792)), (50, (1040, 384)), (16, (80, 2880)), (3, (48, 96))],
)
def test_a_lone_matrix_is_shared_among_blocks(random_packed, rows, shape):
    packed, x = random_packed(shape, "cuda"), torch.randn(rows, shape[1], device="cuda").bfloat16()
    a, b, scale = factors(1, 16, shape, "cuda")
    y = few_rows.multiply(x, [packed], None, few_rows.choose(rows, packed), [Factors(a[0], b[0], scale)])
    assert_close(y, exact(x, packed, Factors(a, b, scale), [rows]))


@pytest.mark.gpu
def test_the_form_for_other_cards_matches(random_packed, monkeypatch):
    """Compiled without Hopper's own instructions, it takes the path that every other card takes."""
    from nibble.nvfp4.kernels import nvrtc

    monkeypatch.setattr(nvrtc, "OWN_INSTRUCTIONS", {})
    packed, ends = random_packed((len(COUNTS), 144, 512), "cuda"), torch.tensor(COUNTS).cumsum(0).int().cuda()
    x = torch.randn(sum(COUNTS), 512, device="cuda").bfloat16()
    for tiling in TILINGS[::2]:
        assert_close(few_rows.multiply(x, [packed], ends, tiling), exact(x, packed, None, COUNTS))
