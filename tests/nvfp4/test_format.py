import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from nibble.errors import Refusal
from nibble.nvfp4 import Packed, dequantize, quantize


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same_as_torchao(weight, amax=None):
    scale = per_tensor_amax_to_scale(weight.abs().max() if amax is None else torch.tensor(amax))
    ours, theirs = quantize(weight, amax), NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale)
    assert torch.equal(ours.codes, theirs.qdata)
    assert torch.equal(ours.block_scales, theirs.scale.view(torch.uint8))
    assert torch.equal(ours.tensor_scale, theirs.per_tensor_scale)
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(dequantize(ours, dtype), theirs.dequantize(dtype))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    rows=st.integers(1, 9),
    blocks=st.integers(1, 5),
    exponent=st.integers(-80, 90),
    spread=st.sampled_from([0, 2, 6]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    seed=st.integers(0, 999),
)
def test_bytes_and_values_are_torchaos(rows, blocks, exponent, spread, dtype, seed):
    sizes = (spread * noise(rows, blocks, 1, seed=seed + 1)).exp() * 2.0**exponent
    assert_same_as_torchao((noise(rows, blocks, 16, seed=seed) * sizes).flatten(1).to(dtype))


@pytest.mark.parametrize("amax", [None, 1.0, 50.0])
def test_a_matrix_of_several_chunks_is_torchaos_under_any_amax(amax):
    assert_same_as_torchao(noise(301, 1040).bfloat16(), amax)


def test_ties_go_to_the_even_code_and_the_even_column_is_the_low_nibble():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    packed = quantize(torch.tensor([ties + [-tie for tie in ties]]), amax=6 * 448)  # Both scales are 1.
    assert packed.codes.tolist() == [[0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]]
    assert packed.block_scales.tolist() == [[0x38]]
    assert dequantize(packed)[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_the_floats_next_to_a_tie_round_as_in_torchao():
    row = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]).repeat(2)
    assert_same_as_torchao(torch.stack([row.nextafter(row * 0), -row.nextafter(row * 2)]), amax=6.0 * 448)


def test_every_code_under_every_block_scale_has_torchaos_value():
    codes = torch.arange(256, dtype=torch.uint8).repeat(127, 1)
    scales = torch.arange(127, dtype=torch.uint8)[:, None].repeat(1, 32)  # With zero and the subnormals.
    scale = torch.tensor(0.37)
    theirs = NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), 16, torch.float32, scale)
    assert torch.equal(dequantize(Packed(codes, scales, scale), torch.float32), theirs.dequantize())


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38, 1e-35, 1e-33])
def test_zeros_and_tiny_weights_give_finite_scales(size):
    weight = torch.zeros(2, 32)
    weight[0, :16] = size
    packed = quantize(weight)
    assert packed.block_scales.max() < 0x7F
    assert packed.tensor_scale.isfinite() and packed.tensor_scale.reciprocal().isfinite()
    assert not packed.codes[1].any()
    assert (dequantize(packed, torch.float32) - weight).abs().max() <= weight.max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_number_of_a_type_comes_back(dtype):
    weight = torch.full((1, 16), -torch.finfo(dtype).max, dtype=dtype)
    torch.testing.assert_close(dequantize(quantize(weight), dtype), weight)


def test_each_expert_has_its_own_tensor_scale():
    weight = noise(3, 8, 32) * torch.tensor([1.0, 0.0, 100.0])[:, None, None]
    together, apart = quantize(weight), [quantize(expert) for expert in weight]
    assert together.shape == (3, 8, 32)
    assert together.nbytes == 3 * (8 * 16 + 8 * 2 + 4)
    assert torch.equal(together.codes, Packed.stack(apart).codes)
    assert torch.equal(dequantize(together), torch.stack([dequantize(expert) for expert in apart]))


def test_the_input_is_left_alone_and_may_be_a_view():
    weight = noise(32, 48)
    assert torch.equal(quantize(weight.T).codes, quantize(weight.T.contiguous()).codes)
    assert torch.equal(weight, noise(32, 48))


def test_dequantize_fills_the_buffer_it_is_given():
    packed, buffer = quantize(noise(4, 32)), torch.empty(4, 32, dtype=torch.bfloat16)
    assert dequantize(packed, out=buffer) is buffer
    assert torch.equal(buffer, dequantize(packed))


def test_a_width_that_16_does_not_divide_is_refused():
    with pytest.raises(Refusal, match=r"\[4, 24\]"):
        quantize(noise(4, 24))
