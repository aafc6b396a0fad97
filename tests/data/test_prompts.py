import json

import pytest

from nibble.data import read_prompts
from nibble.data.prompts import open_prompts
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


@pytest.mark.parametrize("typed", ["2.50", "7e3", "-0", "0.12345678901234567890"])
def test_a_column_stays_text_if_one_cell_would_change_as_a_number(read, typed):
    assert [p.columns["answer"] for p in read("a.csv", f"prompt,answer\na,{typed}\nb,2.5\n")] == [
        typed,
        "2.5",
    ]


def test_a_column_is_one_whatever_its_case_unless_a_row_has_both(read):
    rows = [{"prompt": "a", "Answer": 1, "x": 1, "X": 2}, {"PROMPT": "b", "answer": 2, "X": 3}]
    assert [prompt.columns for prompt in read("a.jsonl", "\n".join(map(json.dumps, rows)))] == [
        {"prompt": "a", "answer": 1, "x": 1, "X": 2},
        {"prompt": "b", "answer": 2, "X": 3},
    ]


def test_a_tools_column_of_mere_names_is_for_the_reward_alone(read):
    [prompt] = read("a.csv", "prompt,tools\na,hammer\n")
    assert (prompt.tools, prompt.columns["tools"]) == (None, "hammer")


def test_an_environments_rows_need_no_prompt(tmp_path):
    (tmp_path / "rows.csv").write_text("\ufefflevel;size\r\n1-1;3\r\n1-2;4\r\n")
    rows = open_prompts(tmp_path / "rows.csv", None, {}, for_environment=True)
    assert [row.columns for row in rows] == [{"level": "1-1", "size": 3}, {"level": "1-2", "size": 4}]
