from collections import Counter

import pytest

from nibble.tasks.mario import MarioTask
from nibble.tasks.mario.demos import opening_chats, pretraining_chats, sft_chats
from nibble.tasks.mario.plans import Plan


def answers(chats):
    return [chat["messages"][1]["content"] for chat in chats]


@pytest.fixture(scope="module")
def pretraining(task):
    return pretraining_chats(task, 60, seed=0)


@pytest.fixture(scope="module")
def sft(task):
    return sft_chats(task, seed=0)


def test_no_example_gets_past_1000(task, prompt, pretraining, sft):
    assert max(score.reward for score in task.score(prompt, answers(pretraining + sft))) < 1000


def test_pretraining_plans_have_48_moves_and_die_in_nes_py(task, prompt, referee, pretraining):
    assert [len(text.split()) for text in answers(pretraining)] == [48] * 60
    assert not any("partial" in chat["messages"][1] for chat in pretraining)
    for text in answers(pretraining[:3]):
        outcome = referee.advance(referee.start, Plan.from_json(task.plan_file(prompt, text)).inputs).outcome
        assert outcome.dead
        assert outcome.x < 1000


def test_sft_plans_are_partial_and_pass_the_first_pipes(task, prompt, sft):
    assert len(sft) == 64
    for chat, text in zip(sft, answers(sft), strict=True):
        assert chat["messages"] == [
            {"role": "user", "content": "Play 1-1."},
            {"role": "assistant", "content": text, "partial": True},
        ]
        assert not task.is_over(prompt, text)
        assert task.score(prompt, [text])[0].reward > 500


def test_copies_of_an_opening_mostly_agree_move_by_move_and_stay_alive_before_1000(task, prompt):
    texts = answers(opening_chats(task, seed=0))
    assert len(set(texts)) > 32
    assert not any(task.is_over(prompt, text) for text in texts)
    assert max(score.reward for score in task.score(prompt, texts)) < 1000
    for place in range(4):  # Five in six, against a third by chance.
        moves = Counter(text.split()[place] for text in texts if len(text.split()) > place)
        assert moves.most_common(1)[0][1] / moves.total() > 0.65


def test_the_seed_decides_the_examples(task):
    assert sft_chats(task, 1, count=4) == sft_chats(task, 1, count=4) != sft_chats(task, 2, count=4)


def test_examples_are_spread_over_the_levels():
    task = MarioTask(["1-1", "4-1"])
    for chats in (sft_chats(task, 0, count=5), pretraining_chats(task, 5, 0)):
        assert Counter(chat["messages"][0]["content"] for chat in chats) == {"Play 1-1.": 3, "Play 4-1.": 2}
