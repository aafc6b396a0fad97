from itertools import pairwise

import pytest
import torch

from nibble.nvfp4 import Packed, dequantize, quantize
from nibble.quantization import feedback
from nibble.quantization.feedback import Metric, round_with_feedback
from nibble.quantization.grid import search, snap, tensor_scale_for
from nibble.quantization.statistics import Inputs

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def values(packed):
    return dequantize(packed, torch.float32)


def nearest_on_grid(units):
    return GRID.to(units)[(units.abs().unsqueeze(-1) - GRID).abs().argmin(-1)] * units.sign()


def correlated(tokens, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mix = torch.randn(width, width, generator=generator) / torch.arange(1, width + 1)[:, None]
    return torch.randn(tokens, width, generator=generator) @ mix


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_snap_gives_the_nearest_value_and_breaks_ties_to_even():
    units = 4 * torch.randn(10_000)
    assert torch.equal(snap(units), nearest_on_grid(units))
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -5.0])
    assert snap(ties).tolist() == [0, 1, 1, 2, 2, 4, 4, -4]


def test_search_comes_within_a_hundredth_of_trying_every_scale():
    weight = torch.randn(64, 64)
    packed = search(weight, float(weight.abs().max()))
    scales = torch.arange(8, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float() * packed.tensor_scale
    blocks, scales = weight.view(-1, 1, 16), scales[:, None]
    least = (nearest_on_grid(blocks / scales) * scales - blocks).square().sum(2).amin(1).sum()
    found = (values(packed) - weight).square().sum()
    assert 0.9999 * least <= found < 1.01 * least
    assert found < 0.8 * (values(quantize(weight)) - weight).square().sum()


@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-20, 1e30])
def test_extreme_weights_stay_finite_and_close(size):
    weight = size * torch.randn(1, 8, 32)
    amax = weight.abs().amax((1, 2))
    fed_back = round_with_feedback(weight, Metric.of(torch.eye(32)[None]), tensor_scale_for(amax))
    for packed in (search(weight[0], float(amax)), fed_back):
        assert packed.tensor_scale.reciprocal().isfinite().all()
        assert (values(packed) - weight).abs().max() <= max(0.7 * size, 1e-37)


def test_the_first_pass_is_gptq_as_published_given_its_scales(monkeypatch):
    """The paper's form, in fp64: each column's error goes onward through the inverse of the moments."""
    monkeypatch.setattr(feedback, "REVISITS", 0)
    weight, x = torch.randn(24, 160), correlated(1000, 160)
    moments = x.T @ x + 10 * torch.eye(160)
    metric = Metric.of(moments[None])
    packed = round_with_feedback(weight[None], metric, tensor_scale_for(weight.abs().max()[None]))
    order = metric.order_EI[0]
    scales = packed.block_scales[0].view(torch.float8_e4m3fn).double() * packed.tensor_scale
    scales, work = scales.repeat_interleave(16, 1)[:, order], weight.double()[:, order]
    inverse = moments.double()[order][:, order].inverse()
    for column in range(160):
        rounded = nearest_on_grid(work[:, column] / scales[:, column]) * scales[:, column]
        work -= ((work[:, column] - rounded) / inverse[column, column]).outer(inverse[column])
        inverse -= inverse[column].outer(inverse[column]) / inverse[column, column]
        inverse[column], inverse[:, column] = 0, 0
    torch.testing.assert_close(values(packed)[0][:, order], work.float())
    error, plain = (((values(p) - weight) @ x.T).square().sum() for p in (packed, quantize(weight)))
    assert error < 0.25 * plain


@each_device
@pytest.mark.parametrize("loudest", [1, 1e4])
def test_a_revisit_lowers_the_error_and_raises_no_rows(monkeypatch, device, loudest):
    """Real inputs have a few columns that are thousands of times the others."""
    weight, x = torch.randn(1, 96, 160), correlated(1000, 160) + 0.1 * torch.randn(1000, 160)
    x[:, ::37] *= loudest
    moments, costs = (x.T @ x)[None], []
    moments[0].diagonal().mul_(1.01)
    for revisits in range(3):
        monkeypatch.setattr(feedback, "REVISITS", revisits)
        scale = tensor_scale_for(weight.abs().amax((1, 2))).to(device)
        packed = round_with_feedback(weight.to(device), Metric.of(moments.to(device)), scale)
        error = (values(packed.to("cpu")) - weight).double()
        costs.append((error @ moments.double() * error).sum(2))
    for before, after in pairwise(costs):
        assert (after <= 1.001 * before).all() and after.sum() < before.sum()


@each_device
def test_a_batch_of_experts_rounds_as_each_would_alone_on_the_cpu(device):
    weight = torch.randn(3, 32, 48) * torch.tensor([1, 10, 0.1])[:, None, None]
    moments = torch.stack([(x := correlated(200, 48, seed)).T @ x + torch.eye(48) for seed in range(3)])

    def rounded(weight, moments):
        return round_with_feedback(weight, Metric.of(moments), tensor_scale_for(weight.abs().amax((1, 2))))

    together: Packed = rounded(weight.to(device), moments.to(device)).to("cpu")
    alone = torch.cat([rounded(weight[n, None], moments[n, None]).codes for n in range(3)])
    assert (together.codes == alone).float().mean() > 0.97  # A near tie may fall either way.


def test_an_expert_leans_on_its_layer_by_how_few_tokens_it_saw():
    common, own, counts = correlated(40_000, 16, seed=1), correlated(1_110, 16, seed=2), [0, 10, 100, 1000]
    inputs = Inputs(5)
    inputs.add(torch.cat((own, common)), torch.tensor([*counts, 40_000]).cumsum(0))
    assert inputs.tokens == [*counts, 40_000]
    moments = inputs.moments(range(5))
    assert (torch.linalg.eigvalsh(moments) > 0).all()

    def likeness(x):
        return torch.cosine_similarity(moments.triu(1).flatten(1), (x.T @ x).triu(1).view(1, -1)).tolist()

    assert likeness(common)[0] > 0.95
    assert likeness(own)[:4] == sorted(likeness(own)[:4]) and likeness(own)[3] > 0.98


def test_a_few_enormous_rows_do_not_spoil_the_matrix_for_the_others():
    """As in one of Granite's experts, where each text's first token is enormous in a few columns."""
    weight, usual = torch.randn(64, 128), correlated(4000, 128) + 0.3 * torch.randn(4000, 128)
    first = torch.zeros(128)
    first[torch.randperm(128)[:12]] = torch.tensor(
        [7e4, 4e4, 4e4, 2e4, 1e4, 2500, 900, 500, 300, 200, 90, 50]
    )
    firsts = first * (1 + 0.05 * torch.randn(100, 128))
    inputs = Inputs(1)
    inputs.add(torch.cat((usual[:3000], firsts)))
    metric, scale = Metric.of(inputs.moments(range(1))), tensor_scale_for(weight.abs().amax()[None])
    ours, plain = values(round_with_feedback(weight[None], metric, scale))[0], values(quantize(weight))
    for rows, share in ((usual[3000:], 1.5), (firsts, 0.2)):
        assert (rows @ (ours - weight).T).square().sum() < share * (rows @ (plain - weight).T).square().sum()


def test_rows_of_zeros_do_not_count_towards_the_usual_length():
    x, with_zeros, alone = correlated(200, 16), Inputs(1), Inputs(1)
    with_zeros.add(torch.cat((x, torch.zeros(300, 16))))
    alone.add(x)
    torch.testing.assert_close(with_zeros.moments(range(1)).triu(1), alone.moments(range(1)).triu(1))
