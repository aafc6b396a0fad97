import pytest
import torch

from nibble.nvfp4 import dequantize_reference, quantize_reference

kernels = pytest.importorskip("nibble.nvfp4.kernels")


def assert_same_bytes(weight, device, amax=None):
    ours = kernels.quantize(weight.to(device), None if amax is None else amax.to(device)).to("cpu")
    theirs = quantize_reference(weight, amax)
    assert torch.equal(ours.tensor_scale, theirs.tensor_scale)
    assert torch.equal(ours.block_scales, theirs.block_scales)
    assert torch.equal(ours.codes, theirs.codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 16), (3, 50, 80), (2, 2, 7, 32)])
def test_quantize_gives_the_reference_bytes(triton_device, dtype, shape):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()).to(dtype)
    assert_same_bytes(weight, triton_device)
    assert_same_bytes(weight, triton_device, amax=torch.tensor(0.7))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-37, 1e-34, 1e37])
def test_quantize_gives_the_reference_bytes_at_the_ends_of_fp32(triton_device, size):
    torch.manual_seed(0)
    assert_same_bytes(torch.randn(16, 32) * torch.logspace(-6, 0, 16)[:, None] * size, triton_device)


def test_ties_go_to_the_even_code_and_the_even_scale(triton_device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    weight = torch.cat([ties, -ties]) * torch.tensor([[448.0], [1.0], [17.0], [19.0]])
    packed = kernels.quantize(weight.to(triton_device))
    assert packed.codes[1].tolist() == [0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]
    assert packed.block_scales.cpu().view(torch.float8_e4m3fn).flatten().tolist() == [448, 1, 16, 20]


@pytest.mark.parametrize("shape", [(1, 16), (3, 50, 80), (0, 16)])
def test_dequantize_gives_the_reference_values(triton_device, random_packed, shape):
    packed = random_packed(shape, triton_device)
    # The interpreter does not round to bf16 as a card does.
    for dtype in [torch.float32, torch.float16] + [torch.bfloat16] * (triton_device == "cuda"):
        out = torch.full(shape, torch.nan, dtype=dtype, device=triton_device)
        assert kernels.dequantize(packed, dtype, out) is out
        assert torch.equal(out.cpu(), dequantize_reference(packed.to("cpu"), dtype))


@pytest.mark.gpu
def test_millions_of_values_give_the_reference_bytes():
    torch.manual_seed(0)
    assert_same_bytes(torch.randn(2, 1024, 6144).bfloat16(), "cuda")
