import json

import pytest

from nibble.data import read_prompts
from nibble.errors import Refusal
from nibble.tasks import Prompt

ASKED = [{"role": "user", "content": "2+2"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "4"}]


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text)
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Prompt": "2+2", "Answer": "4"}, {"prompt": "2+2", "Answer": "4"}),
        ({"prompt": ASKED, "tests": [1]}, {"prompt": ASKED, "tests": [1]}),
        ({"messages": ANSWERED}, {"prompt": ASKED, "messages": ANSWERED}),
    ],
)
def test_a_prompt_keeps_its_row_and_never_shows_the_answer(read, tmp_path, row, columns):
    assert read("a.jsonl", "\n" + json.dumps(row)) == [Prompt(f"{tmp_path}/a.jsonl, line 2", ASKED, columns)]


def test_only_a_column_of_nothing_but_numbers_becomes_numbers(read):
    prompts = read("a.csv", "prompt,number,code,mixed\n1,4,007,4\n2,-0.5,12,four\n3,,1,\n")
    assert [list(prompt.columns.values()) for prompt in prompts] == [
        [4, "007", "4", "1"],
        [-0.5, "12", "four", "2"],
        [None, "1", "", "3"],
    ]


def test_a_single_column_needs_no_quotes(read):
    assert [p.columns["prompt"] for p in read("a.csv", 'prompt\na, b; c\n"d, e"\n')] == ["a, b; c", "d, e"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "no prompts"),
        ('{"question": "a"}', "line 1: .* has 'question'"),
        ('{"prompt": " "}', "empty"),
        (json.dumps({"prompt": ANSWERED}), "nothing to answer"),
    ],
)
def test_a_row_with_nothing_to_answer_is_refused(read, text, cause):
    with pytest.raises(Refusal, match=cause):
        read("a.jsonl", text)
