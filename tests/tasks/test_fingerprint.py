import os
import runpy
import subprocess
import sys
from functools import partial

import pytest

from nibble.tasks import Prompt
from nibble.tasks.user import UserTask
from nibble.tasks.user.fingerprint import fingerprint

SCRIPT = """
import os
steps, BONUS, calls, KEY = 100, 0.5, 0, os.environ.get("JUDGE_KEY")

def size(text):
    return len(text) if KEY else text in {"a", "b", "c"}

def reward(completions, scale=2, **_):
    global calls
    calls += 1
    return [scale * size(text) + BONUS for text in completions]
"""


@pytest.fixture(params=["script", "notebook"])
def define(request, tmp_path_factory):
    def run(source):
        if request.param == "notebook":
            exec(source, scope := {"__name__": "notebook"})
            return scope["reward"]
        (file := tmp_path_factory.mktemp("script") / "train.py").write_text(source)
        return runpy.run_path(file)["reward"]

    return run


@pytest.mark.parametrize(
    "old, new", [("+ BONUS", "- BONUS"), ("0.5", "0.25"), ("len(text)", "-len(text)"), ("scale=2", "scale=3")]
)
def test_a_change_to_code_constant_helper_or_default_is_seen(define, old, new):
    assert fingerprint(define(SCRIPT)) != fingerprint(define(SCRIPT.replace(old, new)))


def test_more_steps_a_new_key_and_having_been_called_change_nothing(define, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "the first key")
    expected = fingerprint(define(SCRIPT))
    monkeypatch.setenv("JUDGE_KEY", "the second key")
    reward = define("# A new first line.\n" + SCRIPT.replace("100", "200"))
    reward(["a"])
    assert fingerprint(reward) == expected


def test_lambdas_closures_partials_and_objects_are_told_apart():
    def scaled(scale):
        return lambda completions: [scale * len(text) for text in completions]

    class Judge:
        def __init__(self, scale):
            self.scale = scale

        def __call__(self, completions):
            return [self.scale] * len(completions)

    def rewards():
        lambdas = [lambda completions: [1], lambda completions: [2]]
        return lambdas + [make(n) for make in (scaled, Judge, partial(partial, scaled)) for n in (1, 2)]

    first, again = ([fingerprint(reward) for reward in rewards()] for _ in range(2))
    assert first == again
    assert len(set(first)) == 8


def test_every_process_agrees():
    program = SCRIPT + "from nibble.tasks.user.fingerprint import fingerprint\nprint(fingerprint(reward))"
    printed = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(printed) == 1


def test_two_functions_of_one_file_are_told_apart(tmp_path):
    (file := tmp_path / "rewards.py").write_text("def a(**_): ...\ndef b(**_): ...\n")
    prompts = [Prompt("p", [{"role": "user", "content": "p"}])]
    a, b, a_again = (UserTask(f"{file}:{name}", prompts).source_digest for name in "aba")
    assert a == a_again != b
