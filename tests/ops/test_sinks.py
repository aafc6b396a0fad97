"""Each form of attention with sinks in plain torch, against a softmax that has one more column."""

import pytest
import torch

from nibble.ops.attend.reference import attend, attend_causally

SCALE = 0.3
CAUSAL = torch.ones(9, 9, dtype=torch.bool).tril()


def scores_and_values(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    return (q.transpose(0, 1) @ k.mT * SCALE).where(CAUSAL, -torch.inf), v


def written_out(q, k, v, sinks):
    scores, v = scores_and_values(q, k, v)
    weights = torch.cat((scores, sinks.view(-1, 1, 1).expand(-1, len(q), 1)), 2).softmax(2)
    return (weights[..., :-1] @ v).transpose(0, 1)


FORMS = {
    "masked": lambda q, k, v, sinks: attend(q, k, v, CAUSAL, SCALE, sinks),
    "causal": lambda q, k, v, sinks: attend_causally(q, k, v, SCALE, sinks),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_results_and_gradients(form, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(9, heads, 16, requires_grad=True) for heads in (4, key_heads, key_heads)]
    sinks, weights = torch.tensor([-30.0, 0.0, 2.5, 100.0]), torch.randn(9, 4, 16)
    found, expected = (
        (out := each(*inputs, sinks), *torch.autograd.grad(out, inputs, weights))
        for each in (FORMS[form], written_out)
    )
    torch.testing.assert_close(found, expected)


def test_bf16_does_not_round_a_sink():
    """Every key's score is 0, and every value 1."""
    zeros, sinks = torch.zeros(9, 1, 16, dtype=torch.bfloat16), torch.tensor([19.27])
    found = attend(zeros, zeros, zeros + 1, CAUSAL, SCALE, sinks)[-1, 0, 0]
    assert float(found) == pytest.approx(9 / (9 + float(sinks.exp())), rel=0.01)
