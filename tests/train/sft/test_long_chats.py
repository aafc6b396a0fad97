import json

import pytest
import torch

import nibble as api
from nibble.data import Chat
from nibble.data.template import Template
from nibble.data.tokenizing import tokenize
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.train.batches import micro_batches
from nibble.train.sft.loop import mean_loss

# As Qwen3's, it writes something in the last turn that it leaves out of the history.
FORGETS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>!{% endif %}"
)


def talk(turns):
    pair = [{"role": "user", "content": "no"}, {"role": "assistant", "content": "yes no"}]
    return Chat(pair * turns, "here")


@pytest.fixture(scope="module")
def model(glm):
    return load_model(glm, None, ModelSettings(device="cpu"), LoraSettings(rank=2, dtype="fp32"))


@pytest.mark.parametrize("source", [None, FORGETS])
def test_loss_and_gradient_are_those_of_each_turn_alone(glm, model, source):
    template, found = Template(glm, {}, source), []
    for examples, budget in (
        (next(tokenize(template, [talk(5)])), 4096),
        (list(template.examples(talk(5))), 1),
    ):
        model.zero_grad()
        loss = mean_loss(model, examples, budget)
        found.append((loss, torch.cat([held.parameter.grad.flatten() for held in model.trainable.values()])))
    # Gradients reach 9, where fp32 steps by 1e-6, and CPUs sum in different orders. A lost turn costs 1.
    torch.testing.assert_close(*found, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("source", [None, FORGETS])
def test_four_times_the_turns_put_at_most_five_times_the_tokens_through_the_model(glm, model, source):
    few, many = (
        [len(batch.tree) for batch in micro_batches(model, examples, 2048)]
        for examples in tokenize(Template(glm, {}, source), [talk(25), talk(100)])
    )
    assert sum(many) <= 5 * sum(few)


def test_branches_stay_within_the_budget(glm, model):
    [examples] = tokenize(Template(glm, {}, FORGETS), [talk(30)])
    sizes = [len(batch.tree) for batch in micro_batches(model, examples, 250)]
    assert len(sizes) > 1
    assert max(sizes) <= 250


def test_the_log_and_the_bar_give_the_speed(glm, tmp_path, capsys):
    api.sft(glm, [{"messages": talk(3).messages}], tmp_path, steps=1, batch_size=2)
    line = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert line["tokens"] == 2 * 3 * len(["<|user|>", "no", "<|assistant|>", "yes", " no", "<|end|>"])
    assert line["tokens"] / line["tokens_per_second"] == pytest.approx(line["seconds"], rel=0.01, abs=0.001)
    assert 0.1 < line["peak_gb"] < 100
    assert f"{line['tokens_per_second']:,.0f} tokens/s" in capsys.readouterr().err


def test_the_bar_says_which_speeds_include_an_evaluation(glm, tmp_path, capsys):
    chats = [{"messages": talk(turns).messages} for turns in range(1, 5)]
    for share in 0, 0.25:
        api.sft(glm, chats, tmp_path / str(share), steps=1, batch_size=2, held_out=share)
        assert ("tokens/s with evaluation" in capsys.readouterr().err) == bool(share)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_run_that_recomputes_on_a_cpu_returns_freed_memory(glm, tmp_path, monkeypatch, recompute):
    calls = []
    monkeypatch.setattr("nibble.train.budget.return_large_blocks", lambda: calls.append(True))
    settings = {"recompute": recompute, "device": "cpu"}
    api.sft(glm, [{"messages": talk(3).messages}], tmp_path, steps=1, batch_size=1, model=settings)
    assert bool(calls) == recompute
