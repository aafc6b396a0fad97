import pytest
import torch

from nibble.ops.linear.projection import DenseLayer, Projection, multiply


def test_padding_experts_rows_changes_neither_product_nor_gradients():
    counts, generator = [0, 17, 1, 64, 0, 131], torch.Generator().manual_seed(0)
    # Small whole numbers, so that every sum is exact until its one rounding.
    x, weight, grad = (
        torch.randint(-2, 3, shape, generator=generator).bfloat16().requires_grad_()
        for shape in ((213, 24), (6, 10, 24), (213, 10))
    )
    found = multiply(x, weight, torch.tensor(counts).cumsum(0, dtype=torch.int32))
    expected = torch.cat(
        [rows.float() @ w.float().T for rows, w in zip(x.split(counts), weight, strict=True)]
    )
    assert found.equal(expected.bfloat16())
    gradients = (torch.autograd.grad(y, (x, weight), grad.to(y.dtype)) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_stacked_weights_give_each_projection_its_own_product():
    pytest.importorskip("triton")
    from nibble.ops.linear.decoding import linears

    generator = torch.Generator().manual_seed(0)
    x, whole = (torch.randn(rows, 24, generator=generator) for rows in (40, 28))
    weights = [torch.nn.Parameter(rows, requires_grad=False) for rows in whole.split([16, 4, 8])]
    projections = [Projection(DenseLayer(weight), None, weight.numel()) for weight in weights]
    projections[0].stack = whole
    found = linears(projections, x)
    torch.testing.assert_close(found, [x @ weight.T for weight in weights])
    assert len({y.untyped_storage().data_ptr() for y in found}) == 1
