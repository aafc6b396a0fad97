"""`max_lag=1` with the embedded engine, which draws ahead just before the update."""

import signal
import subprocess
import sys

import pytest
import torch

from nibble.errors import Refusal
from nibble.model.contexts.tree import TreeContext
from nibble.tasks import Prompt, Score, Task
from nibble.train.rl import objective
from nibble.train.rl.loop import train_rl
from nibble.train.run.job import Job
from nibble.train.settings import RlSettings

QUICK = {"max_tokens": 3, "group_size": 4, "lr": 0.01, "evaluation_samples": 0, "held_out": 0}
QUICK |= {"lora": {"rank": 8}, "model": {"device": "cpu"}, "max_lag": 1, "steps": 4}


class Recorded(Task):
    """Every group of the prompt `flat` is uniform, and so is refilled."""

    prompts = tuple(Prompt(text, [{"role": "user", "content": text}]) for text in ("yes", "flat", "no"))

    def __init__(self, failing=None):
        self.scored, self.failing = [], failing

    def score(self, prompt, completions, tokens=()):
        if len(self.scored) == self.failing:
            raise Refusal("the reward failed")
        self.scored.append((prompt.name, tokens))
        return [Score(sum(sampled) * (prompt.name != "flat"), False, "") for sampled in tokens]

    def is_over(self, prompt, text):
        return False


@pytest.fixture
def train(packed_glm, tmp_path, log_of):
    def run(out, task, **settings):
        train_rl(Job(str(packed_glm), tmp_path / out), task, RlSettings.parse(QUICK | settings))
        return log_of(tmp_path / out)

    return run


def test_a_lag_changes_which_weights_draw_and_not_what_is_asked(train):
    plain, lagged = train("0", at_once := Recorded(), max_lag=0), train("1", ahead := Recorded())
    assert [name for name, _ in ahead.scored] == [name for name, _ in at_once.scored]
    assert lagged[0] == plain[0] | {"lag": 0} and not any("lag" in row for row in plain)
    # Where the round sampled ahead was uniform, the step trains on its refill, from the present weights.
    assert [row["lag"] for row in lagged[1:]] == [row["groups"] == 1 for row in lagged[1:]]
    assert {row["lag"] for row in lagged[1:]} == {0, 1}


def test_the_importance_weights_are_the_present_policy_over_the_one_that_drew(train, monkeypatch):
    """A lone prompt and one token, so that each step's policy is one row of numbers."""
    seen, weigh = [], objective.importance_weights
    monkeypatch.setattr(objective, "importance_weights", lambda *given: seen.append(given) or weigh(*given))
    task = Recorded()
    task.prompts = task.prompts[:1]
    train("out", task, max_tokens=1, group_size=128, steps=3)
    tokens = [[token for [token] in group] for _, group in task.scored]
    for step in (1, 2):
        earlier = dict(zip(tokens[step - 1], seen[step - 1][0].tolist(), strict=True))
        shared = [place for place, token in enumerate(tokens[step]) if token in earlier]
        present, sampled = (logprobs[shared] for logprobs in seen[step][:2])
        expected = torch.tensor([earlier[tokens[step][place]] for place in shared])
        torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
        assert len(shared) > 10 and (present - sampled).abs().mean() > 0.01


@pytest.mark.parametrize(
    ("dtype", "engine", "replays"),
    [("bf16", {}, True), ("bf16", {"replay": False}, False), ("fp32", {}, False)],
)
def test_in_bf16_every_pass_takes_the_samplers_experts(train, monkeypatch, dtype, engine, replays):
    """Those of the reference and of the bound too, and those of a round that was sampled ahead."""
    given, routes = [], TreeContext.routes
    monkeypatch.setattr(TreeContext, "routes", lambda *each: given.append(routes(*each)) or given[-1])
    log = train(
        "out", Recorded(), steps=2, kl_coefficient=0.1, engine=engine, model={"device": "cpu", "dtype": dtype}
    )
    assert {each is not None for each in given} == {replays} and log[0]["logprob_gap"] < 0.05


def test_a_failed_reward_loses_no_draw(train):
    unbroken = train("whole", whole := Recorded())
    with pytest.raises(Refusal, match="the reward failed"):
        train("broken", Recorded(failing=len(whole.scored) - 2))
    assert train("broken", Recorded()) == unbroken


KILLER = """
import os, pathlib, signal
def total(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2 and (order := pathlib.Path(__file__).with_name("kill")).exists():
        order.unlink()
        os.kill(os.getppid(), signal.SIGKILL)
    return list(map(sum, completion_ids))
"""


@pytest.mark.slow
def test_a_killed_run_resumes_as_if_it_had_never_stopped(nibble, packed_glm, tmp_path, log_of):
    (tmp_path / "reward.py").write_text(KILLER)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "yes"}\n{"prompt": "no"}\n')
    arguments = ["rl", f"--model={packed_glm}", f"--task={tmp_path}/reward.py:total"]
    arguments += [f"--data={tmp_path}/prompts.jsonl", "--set=save_seconds=0"]
    arguments += [f"--set={key}={value}" for key, value in QUICK.items()]
    command = [sys.executable, "-m", "nibble", *arguments]
    nibble(*arguments, f"--out={tmp_path}/whole")
    (tmp_path / "kill").touch()
    assert subprocess.run([*command, f"--out={tmp_path}/killed"]).returncode == -signal.SIGKILL
    assert "Resuming after step 2" in nibble(*arguments, f"--out={tmp_path}/killed")
    assert log_of(tmp_path / "killed") == log_of(tmp_path / "whole")
