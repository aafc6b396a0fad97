"""The `te` back end. Most tests need Transformer Engine (`make test-te`), and some a Blackwell card."""

import inspect
import os
from importlib.util import find_spec

import pytest
import torch

from nibble.errors import Refusal
from nibble.nvfp4 import blackwell, dequantize_reference, quantize_reference
from nibble.nvfp4.layers import packed_layer

COUNTS = [130, 0, 1, 40]


def weights(shape, device="cpu"):
    torch.manual_seed(0)
    sizes = torch.logspace(-2, 0, shape[0])[:, None, None] if len(shape) == 3 else 1
    return (torch.randn(shape) * sizes).bfloat16().to(device)


def test_scales_are_padded_with_zeros_to_whole_tiles_and_codes_are_shared():
    weight = weights((2, 160, 96))
    packed = quantize_reference(weight)
    codes, scales, amax = blackwell.rowwise_fields(packed)
    assert codes.data_ptr() == packed.codes.data_ptr()
    assert scales.shape == (2, 256, 8)
    assert torch.equal(scales[:, :160, :6], packed.block_scales)
    assert scales.count_nonzero() == 2 * 160 * 6
    torch.testing.assert_close(amax, weight.float().abs().amax((1, 2))[:, None])


@pytest.fixture
def engine():
    if not find_spec("transformer_engine") and not os.environ.get("NIBBLE_TEST_TE"):
        pytest.skip("needs Transformer Engine")
    return blackwell.load().pytorch


@pytest.fixture
def reference(engine):
    from transformer_engine.pytorch.custom_recipes import reference_nvfp4

    return reference_nvfp4


@pytest.fixture
def card(reference):
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs a Blackwell card")
    return "cuda"


@pytest.mark.parametrize("shape", [(128, 64), (160, 96)])
def test_the_fields_are_those_of_transformer_engines_reference(reference, shape):
    from transformer_engine.pytorch import NVFP4Quantizer

    # bf16 values can fall on a tie between two codes, which the two quantizers' last bits break differently.
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    theirs = reference.NVFP4QuantizerRef(reference.reference_utils.Fp4Formats.E2M1).quantize(weight)
    codes, scales, amax = (field[0] for field in blackwell.rowwise_fields(quantize_reference(weight)))
    assert scales.shape == NVFP4Quantizer.get_scale_shape(None, shape, columnwise=False)
    assert torch.equal(scales[: shape[0], : shape[1] // 16], theirs.scale.view(torch.uint8))
    assert torch.equal(codes, theirs.data)
    torch.testing.assert_close(amax, theirs.global_amax_row)


@pytest.fixture
def cpu_engine(engine, reference, monkeypatch):
    """Its own classes take every argument. Only the two calls that launch kernels are done in torch."""

    def quantize(quantizer, x):
        def fields(matrix):
            made = reference.NVFP4QuantizerRef(reference.reference_utils.Fp4Formats.E2M1).quantize(
                matrix.float()
            )
            scales = torch.zeros(quantizer.get_scale_shape(matrix.shape, False), dtype=torch.uint8)
            scales[: len(matrix), : matrix.shape[1] // 16] = made.scale.view(torch.uint8)
            return made.data, scales, made.global_amax_row

        rowwise, columnwise = (
            fields(x),
            fields(x.T.contiguous()) if quantizer.columnwise_usage else [None] * 3,
        )
        return engine.NVFP4TensorStorage(
            *rowwise[:2],
            *columnwise[:2],
            rowwise[2],
            columnwise[2],
            quantizer.dtype,
            quantizer.scale_dtype,
            quantizer,
            False,
        )

    def values(stored):
        nibbles = torch.stack((stored._rowwise_data & 15, stored._rowwise_data >> 4), -1).flatten(1).long()
        signed = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (1 - 2 * (nibbles >> 3))
        scales = stored._rowwise_scale_inv.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
        return signed * scales[: len(signed), : signed.shape[1]] * stored._amax_rowwise / (6 * 448)

    def product(weights, transposed, inputs, inputs_transposed, out, dtype, splits, *others):
        assert transposed and not inputs_transposed and others[2] is True  # One output for all groups.
        for weight, rows, part in zip(weights, inputs, out[0].split(splits), strict=True):
            part.copy_(values(rows) @ values(weight).T)

    gemm = inspect.getmodule(engine.cpp_extensions.general_grouped_gemm)
    monkeypatch.setattr(engine.NVFP4Quantizer, "quantize_impl", quantize)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(gemm.tex, "te_general_grouped_gemm", product)
    monkeypatch.setattr(gemm, "get_sm_count", lambda: 148)
    monkeypatch.setattr(gemm, "get_cublas_workspace", lambda *_: [torch.empty(1)])
    monkeypatch.setattr(gemm, "_empty_tensor", lambda: torch.empty(0))


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_product_passes_through_transformer_engines_own_python(cpu_engine, stochastic):
    packed, x = quantize_reference(weights((4, 160, 96))), torch.randn(sum(COUNTS), 96)
    y = blackwell.multiply(x, packed, torch.tensor(COUNTS).cumsum(0), stochastic)
    matrices = dequantize_reference(packed, torch.float32)
    exact = torch.cat(
        [rounded(rows) @ matrix.T for rows, matrix in zip(x.split(COUNTS), matrices, strict=True)]
    )
    assert error(y, exact) < 1e-3


def test_both_stock_layouts_are_read_from_the_fields_of_its_own_storage(cpu_engine):
    packed = quantize_reference(weights((2, 160, 96)))
    rowwise, columnwise = (
        dequantize_reference(one, torch.float32) for one in blackwell.stock_layouts(packed)
    )
    exact = dequantize_reference(packed, torch.float32)
    assert error(rowwise, exact) < 0.01 and error(columnwise.mT, exact) < 0.15


def error(ours, exact):
    return (ours.float() - exact).norm() / exact.norm()


def rounded(x):
    return dequantize_reference(quantize_reference(x), torch.float32) if len(x) else x.float()


@pytest.mark.gpu
@pytest.mark.parametrize("layouts", [1, 2])
@pytest.mark.parametrize("shape", [(4, 256, 512), (4, 160, 96), (576, 256)])
def test_forward_is_w4a4_and_backward_reads_the_chosen_layout(card, layouts, shape):
    packed = quantize_reference(weights(shape, card))
    layer = packed_layer(packed, "te", layouts)
    counts = COUNTS if len(shape) == 3 else [sum(COUNTS)]
    ends = torch.tensor(counts).cumsum(0).to(card, torch.int32) if len(shape) == 3 else None
    x = torch.randn(sum(counts), shape[-1]).to(card, torch.bfloat16).requires_grad_()
    grad = torch.randn(sum(counts), shape[-2]).to(card, torch.bfloat16)
    y = layer(x, ends)
    y.backward(grad)

    stored = layer.dequantize(torch.float32)
    # Quantizing again in square blocks costs about a tenth. One layout keeps the checkpoint's values.
    assert error(stored, dequantize_reference(packed, torch.float32)) <= (0 if layouts == 1 else 0.15)
    groups = zip(*(t.detach().split(counts) for t in (x, y, grad, x.grad)), strict=True)
    for matrix, (rows, outputs, grads, row_grads) in zip(stored.view(-1, *shape[-2:]), groups, strict=True):
        if len(rows):
            assert error(outputs, rounded(rows) @ matrix.T) < 0.03  # Without the rounding of x it is 0.09.
            assert error(row_grads, grads.float() @ matrix) < (0.01 if layouts == 1 else 0.2)
    assert layer.nbytes == layouts * packed.nbytes


@pytest.mark.gpu
def test_a_width_that_cublas_cannot_take_is_sent_to_triton(card):
    with pytest.raises(Refusal, match="use the triton back end"):
        packed_layer(quantize_reference(weights((32, 48), card)), "te")
