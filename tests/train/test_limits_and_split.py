"""Rows past the length limit, and which rows are held out."""

import hashlib
import json
import os
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

import nibble
from nibble.data import read_chats, read_prompts
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.system.seeds import derive_seed
from nibble.tasks.user import UserTask
from nibble.train.order import hold_out
from nibble.train.rl.prompts import RlData
from nibble.train.settings import RlSettings, SftSettings
from nibble.train.sft.data import SftData

LONG = "<" + "x" * 98 + ">"


@pytest.fixture(scope="module")
def template(glm):
    return Template(glm, {})


def rows(count, long=()):
    return [{"prompt": LONG if n in long else f"q{n}", "completion": "yes"} for n in range(1, count + 1)]


def task_of(given):
    return UserTask(lambda completions, **_: [0.0] * len(completions), read_prompts(given))


@pytest.fixture(params=["sft", "rl"])
def kept(request, template):
    """How many rows are trained on, and the longest sequence."""

    def make(given, positions=4096, memory=None, **settings):
        if request.param == "sft":
            data = SftData(
                read_chats(given), template, SftSettings(held_out=0, **settings), positions, memory
            )
            return len(data.chats), data.longest
        parsed = RlSettings(held_out=0, max_tokens=2, **settings)  # As long as "yes" and its stop token.
        data = RlData(task_of(given), template, parsed, positions, memory)
        return len(data.prompts), data.longest

    return make


def test_one_long_row_in_a_hundred_is_left_out_and_named(kept, capsys):
    assert kept(rows(100, [7]), max_length=50) == (99, len("q100") + 4)
    said = capsys.readouterr().err
    assert "1 of 100 rows is too long. data, row 7" in said
    assert "max_length=50" in said


def test_more_are_refused_and_each_is_named(kept):
    with pytest.raises(Refusal, match=r"2 of 100 rows .* row 7.*; row 9 has 10\d\. .*too_long=drop"):
        kept(rows(100, [7, 9]), max_length=50)
    with pytest.raises(Refusal, match=r"row 20 has 10\d; and 10 more"):
        kept(rows(30, range(31)), max_length=50)


def test_too_long_overrides_the_share(kept):
    assert kept(rows(4, [1, 2]), max_length=50, too_long="drop")[0] == 2
    with pytest.raises(Refusal, match="1 of 200 rows"):
        kept(rows(200, [1]), max_length=50, too_long="refuse")
    with pytest.raises(Refusal, match="within max_length=50"):
        kept(rows(1, [1]), max_length=50, too_long="drop")


@pytest.mark.parametrize(
    ("limits", "name"),
    [
        ({"positions": 40, "memory": 60, "max_length": 50}, "model.* 40 positions"),
        ({"positions": 60, "memory": 40, "max_length": 50}, "the 40 tokens that fit in memory"),
        ({"positions": 60, "memory": 50, "max_length": 40}, "max_length=40"),
    ],
)
def test_the_least_limit_is_named(kept, limits, name):
    with pytest.raises(Refusal, match=name):
        kept(rows(2, [1]), **limits)


def test_a_cut_chat_keeps_its_start_and_gets_no_stop(template, capsys):
    chats = read_chats([{"prompt": "q", "completion": LONG}, {"prompt": LONG, "completion": "yes"}])
    data = SftData(chats, template, SftSettings(max_length=10, too_long="cut"))
    [[example]] = data.chats
    assert (template.decode(example.completion, special_tokens=True), data.longest) == ("<xxxxxx", 10)
    assert "are cut, which leaves nothing to train on in 1 of them." in capsys.readouterr().err


def test_a_cut_prompt_loses_its_middle(template):
    data = RlData(task_of(rows(1, [1])), template, RlSettings(max_tokens=2, too_long="cut"), 25)
    [prompt] = data.prompts
    assert (prompt.messages[0]["content"], data.longest) == ("<" + "x" * 19 + ">", 25)


def test_eval_leaves_a_long_row_out(glm):
    [metrics] = nibble.evaluate(glm, data=rows(3, [2]), max_length=50, too_long="drop")
    assert metrics["tokens"] == 2 * 2


@pytest.mark.parametrize("count", [1, 19, 100, 6000])
@pytest.mark.parametrize("together", [True, False])
def test_without_copies_or_the_setting_the_split_is_the_head_of_one_shuffle(count, together):
    keys = np.arange(count) * 7 if together else np.zeros(count)
    trained, held = hold_out(keys, [False] * count, SftSettings(keep_copies_together=together))
    order = np.random.default_rng(derive_seed("order", 0, 0)).permutation(count).tolist()
    edge = min(count // 20, 256)
    assert (held.tolist(), trained.tolist()) == (order[:edge], order[edge:])


@pytest.mark.parametrize(("kinds", "copies", "held_kinds"), [(100, 3, 5), (100, 300, 5), (4, 25, 0)])
def test_copies_fall_on_one_side(kinds, copies, held_kinds):
    keys = np.arange(kinds * copies) % kinds
    trained, held = hold_out(keys, [False] * len(keys), SftSettings())
    assert (len(set(keys[held])), len(held)) == (held_kinds, min(held_kinds * copies, 256))
    assert Counter(keys[trained]) == dict.fromkeys(set(range(kinds)) - set(keys[held]), copies)


def test_a_prompt_is_a_copy_whatever_its_other_columns(template):
    given = [{"prompt": f"q{n % 40}", "id": n} for n in range(120)]
    data = RlData(task_of(given), template, RlSettings(), 4096)
    trained, held = ({p.columns["prompt"] for p in side} for side in (data.prompts, data.held_out))
    assert (len(trained), len(held), trained & held) == (38, 2, set())


def test_the_limit_does_not_move_the_split(template):
    chats = read_chats(rows(200, [3]))
    held = [SftData(chats, template, SftSettings(), positions).held_out for positions in (50, 4096)]
    assert held[0] == held[1] != []


def test_a_reward_gets_the_values_that_it_was_given():
    values = {"grid": ((1, 2), (3, 4)), "seen": {"a"}, "by_place": {(0, 1): 2, 3: 4}, "part": Fraction(1, 3)}

    def same(completions, grid, seen, by_place, part, **_):
        return [float([*grid, *seen, *by_place, *part] == list(values.values()))]

    task = UserTask(same, read_prompts([{"prompt": "a?", **values}]))
    assert task.score(task.prompts[0], ["b"])[0].reward == 1


def test_the_digest_is_of_the_rows_as_json(template):
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

    asked, answer = {"role": "user", "content": "é"}, {"role": "assistant", "content": "yes"}
    chats = read_chats([{"messages": [asked, answer]}] * 2)
    assert SftData(chats, template, SftSettings()).digest == digest([[[asked, answer], None]] * 2)
    task = task_of([{"prompt": "é", "pair": (1, np.int64(2)), "by": {10: 1, 9: 2}}])
    columns = {"prompt": "é", "pair": [1, 2], "by": {"10": 1, "9": 2}}
    assert RlData(task, template, RlSettings(), 4096).digest == digest([[[asked], columns]])


def test_values_of_any_type_have_one_digest_in_every_process():
    program = (
        "from nibble.data.digests import as_json, plain\n"
        "class Board:\n"
        "    def __init__(self): self.cells, self.me = set('abcdef'), self\n"
        "print(as_json(plain([Board(), object(), frozenset('uvwxyz'), {(1, 2): print}])))"
    )
    printed = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1
    assert b'["a", "b", "c", "d", "e", "f"]' in printed.pop()
