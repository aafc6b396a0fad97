import pytest
import torch

from nibble.errors import Refusal
from nibble.nvfp4.grouped import grouped_matmul

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COUNTS = [[3, 0, 70, 1, 0], [0, 0, 5], [0, 0], [1], [0, 1, 0]]


def one_product_an_expert(x, weight, counts):
    return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts), weight, strict=True)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("out", "width"), [(64, 192), (2, 48), (48, 1), (5, 3)])
def test_product_and_both_gradients_match_one_product_an_expert(device, dtype, tolerance, out, width):
    torch.manual_seed(0)
    for counts in COUNTS:
        x = torch.randn(sum(counts), width).to(device, dtype).requires_grad_()
        weight = torch.randn(len(counts), out, width).to(device, dtype).requires_grad_()
        grad = torch.randn(sum(counts), out).to(device, dtype)
        y = grouped_matmul(x, weight, torch.tensor(counts).cumsum(0).to(device, torch.int32))
        exact = one_product_an_expert(x.double(), weight.double(), counts)
        found = (y, *torch.autograd.grad(y, (x, weight), grad))
        wanted = (exact.to(dtype), *torch.autograd.grad(exact, (x, weight), grad.double()))
        for ours, theirs in zip(found, wanted, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=10 * tolerance)
        assert not found[2][torch.tensor(counts) == 0].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strided_inputs_and_a_broadcast_gradient_are_taken(device, dtype):
    x = torch.ones(4, 33, device=device, dtype=dtype)[:, 1::2].requires_grad_()
    weight = torch.ones(8, 16, device=device, dtype=dtype).expand(2, 8, 16).requires_grad_()
    grouped_matmul(x, weight, torch.tensor([1, 4], dtype=torch.int32, device=device)).sum().backward()
    assert x.grad.unique().tolist() == [8]
    assert [matrix.unique().tolist() for matrix in weight.grad] == [[1], [3]]


@pytest.mark.parametrize(
    ("x", "ends", "cause"),
    [
        (torch.ones(4, 8), torch.tensor([1, 4], dtype=torch.int32), "cannot multiply"),
        (torch.ones(4, 16), torch.tensor([1, 4]), "int32"),
        (torch.ones(4, 16), torch.tensor([4], dtype=torch.int32), "2 values"),
        (torch.ones(4, 16).bfloat16(), torch.tensor([1, 4], dtype=torch.int32), "one dtype"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(x, ends, cause):
    with pytest.raises(Refusal, match=cause):
        grouped_matmul(x, torch.ones(2, 8, 16), ends)
