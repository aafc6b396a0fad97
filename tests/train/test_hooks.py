"""Callbacks, and a user's loss in RL."""

import json

import pytest

import nibble as api
from nibble.report.logs import read_run

PROMPTS = [{"prompt": f"q{n}"} for n in range(4)]
RL = {"steps": 2, "groups": 1, "group_size": 4, "max_tokens": 3, "evaluation_samples": 0, "lr": 1e-3}
PPO = """
import torch

def ppo(ratios, advantages):
    return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.28) * advantages)
"""


def first_token(completion_ids, **_):
    return [ids[0] / 100 for ids in completion_ids]


def test_a_callback_sees_the_log_and_stops_a_run_that_then_resumes(small_llama, chats, tmp_path, log_of):
    seen, settings = [], {"steps": 4, "batch_size": 2}
    stopping = [lambda log: log["step"] == 2, seen.append, lambda log: log.clear() or 7]
    assert api.sft(small_llama, chats, tmp_path / "out", callbacks=stopping, **settings).is_dir()
    logged = [line["loss"] for line in log_of(tmp_path / "out")]
    assert len(seen) == 2 and [line["loss"] for line in seen] == pytest.approx(logged)
    assert read_run(tmp_path / "out").fault is None
    with pytest.raises(ZeroDivisionError):
        api.sft(small_llama, chats, tmp_path / "out", callbacks=lambda log: 1 / 0)
    assert "ends after 3 of 4 steps" in read_run(tmp_path / "out").fault
    api.sft(small_llama, chats, tmp_path / "out", callbacks=[seen.append])
    api.sft(small_llama, chats, tmp_path / "alone", **settings)
    assert [line["step"] for line in seen] == [1, 2, 4]
    assert log_of(tmp_path / "out") == log_of(tmp_path / "alone")
    with pytest.raises(api.Refusal, match="a callback must be a function"):
        api.sft(small_llama, chats, tmp_path / "out", callbacks=["print"])


def test_rl_that_a_callback_stops_is_evaluated_where_it_stands(small_llama, tmp_path, log_of):
    api.rl(small_llama, first_token, PROMPTS, tmp_path, callbacks=[lambda _: True], held_out=0.25, **RL)
    evaluation = json.loads((tmp_path / "evaluation.json").read_text())
    assert len(log_of(tmp_path)) == 1 and evaluation["after"] and evaluation["best"]["step"] <= 2


def test_ppo_written_by_a_user_trains_as_nibbles_and_must_stay_the_same(small_llama, tmp_path, log_of):
    (file := tmp_path / "my_losses.py").write_text(PPO)
    for out, loss in (("ours", None), ("theirs", f"{file}:ppo")):
        api.rl(small_llama, first_token, PROMPTS, tmp_path / out, loss=loss, updates=2, **RL)
    assert log_of(tmp_path / "ours") == log_of(tmp_path / "theirs")
    file.write_text(PPO.replace("0.8", "0.7"))
    with pytest.raises(api.Refusal, match="the loss's content was"):
        api.rl(small_llama, first_token, PROMPTS, tmp_path / "theirs", steps=3)


def test_a_loss_may_ask_for_the_reference_and_acts_without_advantages(small_llama, tmp_path, log_of):
    def away(logprobs, reference_logprobs):
        return logprobs - reference_logprobs

    api.rl(small_llama, lambda completions, **_: [0] * len(completions), PROMPTS, tmp_path, loss=away, **RL)
    first, second = log_of(tmp_path)
    assert first["loss"] == pytest.approx(0, abs=1e-6) and first["grad_norm"] > 0 and second["loss"] != 0


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda logprobs: logprobs.mean(), "a value for each of its"),
        (lambda advantages: advantages, "has no gradient"),
        (lambda logits: logits, "It may take logprobs"),
        (lambda **_: {}["x"], "raised KeyError"),
        ("nowhere.py:f", "there is no file"),
        (f"{api.__path__[0]}/errors.py:ppo", "has no such function"),
    ],
)
def test_a_faulty_loss_is_refused(small_llama, tmp_path, loss, cause):
    with pytest.raises(api.Refusal, match=cause):
        api.rl(small_llama, first_token, PROMPTS, tmp_path, loss=loss, **RL)
