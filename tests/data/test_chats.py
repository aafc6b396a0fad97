import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from nibble.data import read_chats
from nibble.errors import Refusal

QUESTION, ANSWER = 'Où est "ici", là;\nbas?', " Près\tdu café 🙂"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **rest):
    return {"role": "assistant", "content": text, **rest}


CHAT = [user(QUESTION), assistant(ANSWER)]
LAYOUTS = {
    "messages": {"messages": CHAT},
    "text": {"prompt": QUESTION, "completion": ANSWER},
    "conversational": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "sharegpt": {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
    "alpaca": {"instruction": QUESTION, "input": "", "output": ANSWER},
}


def save(file, rows, cell=json.dumps):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".json":
        file.write_text(json.dumps(rows, indent=2))
    elif file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with file.open("w", newline="", encoding="utf-8") as handle:
            writer = csv.writer(handle, "excel-tab" if file.suffix == ".tsv" else "excel")
            writer.writerow(rows[0])
            writer.writerows([v if isinstance(v, str) else cell(v) for v in row.values()] for row in rows)
    return file


def messages(file):
    return [chat.messages for chat in read_chats(file)]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_gives_the_same_chat(tmp_path, layout, suffix):
    assert messages(save(tmp_path / f"mes données.{suffix}", [LAYOUTS[layout]] * 2)) == [CHAT] * 2


def test_a_list_that_pandas_wrote_to_csv_is_read(tmp_path):
    assert messages(save(tmp_path / "a.csv", [{"messages": CHAT}], cell=repr)) == [CHAT]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_tool_calls_and_flags_are_kept_and_nulls_are_not(tmp_path, suffix):
    calls, tools = [{"function": {"name": "now"}}], [{"name": "now"}]
    rest = [{"role": "tool", "content": "noon", "name": "now"}, assistant("It is", partial=True)]
    given = [user("Time?"), assistant(None, tool_calls=calls), *rest]
    [chat] = read_chats(save(tmp_path / f"a.{suffix}", [{"messages": given, "tools": tools}]))
    assert (chat.messages, chat.tools) == ([user("Time?"), assistant("", tool_calls=calls), *rest], tools)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": "d"},
            [user("a"), assistant("b", train=False), user("c"), assistant("d")],
        ),
        (
            {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 4},
            [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c\n\nd"), assistant("4")],
        ),
        (
            {"messages": [user("a"), assistant("b", weight=0), *CHAT]},
            [user("a"), assistant("b", weight=0, train=False), *CHAT],
        ),
        ({"Messages": [{"Role": "USER", "Content": QUESTION}, {**CHAT[1], "role": "Assistant"}]}, CHAT),
        ({"prompt": "a summary", "messages": CHAT}, CHAT),
        ({"messages": [user([{"type": "text", "text": QUESTION}]), CHAT[1]]}, CHAT),
    ],
)
def test_a_row_becomes_these_messages(tmp_path, row, expected):
    assert messages(save(tmp_path / "a.jsonl", [row])) == [expected]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_encoding_line_endings_and_blank_lines_do_not_matter(tmp_path, suffix, encoding, newline):
    file = save(tmp_path / f"a.{suffix}", [LAYOUTS["text"]])
    file.write_text(f"\n  \n{file.read_text()}\n\n", encoding=encoding, newline=newline)
    assert messages(file) == [CHAT]


@pytest.mark.parametrize(
    "text",
    [
        "My data, 2025\n\nPROMPT;Completion\na, b;c\n;\n",
        "sep=;\n prompt ; completion ;;\na, b;c;;\n",
        "prompt\tcompletion\na, b\tc",
        'prompt, completion\n"a, b", c\n',
        ',prompt,completion\n0,"a, b",c\n',
        'prompt,completion\n\ufeffprompt,completion\n"a, b",c\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert messages(tmp_path / "a.csv") == [[user("a, b"), assistant("c")]]


ROW = b'{"prompt": "a", "completion": "b"}'


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        ("jsonl", b"", "no assistant message"),
        ("jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        ("jsonl", ROW.replace(b'"b"', b'""'), "no assistant message"),
        ("csv", b"prompt,completion\na,b\nTotal,\n", "line 3: the answer's cell is empty"),
        ("jsonl", ROW + b"\n\n" + ROW[:-4], "line 3: not valid JSON"),
        ("jsonl", ROW + b"\n" + ROW.replace(b'"a"', b'"\xe9"'), "line 2: this is not Unicode"),
        ("jsonl", ROW.replace(b'"a"', b'"\\ud83d"'), "half of a character"),
        ("jsonl", ROW.replace(b"completion", b"prompt"), "'prompt' is given twice"),
        ("jsonl", b'{"Prompt": "c", ' + ROW[1:], "both 'Prompt' and 'prompt'"),
        ("jsonl", b'{"question": "a"}', "this one has 'question'"),
        ("jsonl", ROW.replace(b'"b"', b"2.50"), "completion must be text"),
        ("jsonl", b'{"messages": [{"role": "bot", "content": "a"}]}', "message 1 of messages .* 'bot'"),
        ("jsonl", b'{"messages": [{"role": "assistant", "content": "a"}]}', "speaks first"),
        ("jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ("jsonl", b'{"x": ' + b"[" * 64 + b"]" * 64 + b"}", "limit of 64 levels"),
        ("json", b"[\n" + ROW + b",\n3]", r"line 3 \(row 2\): a row must be an object"),
        ("json", b"[" + ROW + b",", "never ends"),
        ("csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 cells, but the header has 2"),
        ("csv", b"prompt,completion\na\n", "line 2: 1 cells"),
        ("csv", b'prompt,completion\na,"b\nc,d\n', "line 2: a quoted cell"),
        ("csv", b"prompt,completion,prompt\n", "line 1: the column 'prompt' is given twice"),
        ("csv", b"Messages\nprompt,completion\na,b\n", "line 2: both this and line 1"),
        ("csv", b"a,b\n", "no header"),
        ("xlsx", b"PK\x03\x04", "workbook"),
        ("parquet", b"PAR1 cut", "not valid Parquet"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_cause(tmp_path, suffix, content, cause):
    (tmp_path / f"a.{suffix}").write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        read_chats(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_a_long_row_is_read_whole_and_one_past_the_limit_is_refused(tmp_path, suffix):
    file = tmp_path / f"a.{suffix}"
    assert messages(save(file, [{"prompt": "a" * 4_000_000, "completion": "b"}]))[0][0] == user(
        "a" * 4_000_000
    )
    with pytest.raises(Refusal, match="limit of 16,000,000 characters"):
        read_chats(save(file, [{"prompt": "a" * 16_000_000, "completion": "b"}]))


@pytest.mark.parametrize(
    ("flag", "trains"),
    [
        *(
            ({name: no}, False)
            for name in ("loss", "Train", "step_loss_mask", "WEIGHT")
            for no in (False, 0, "0")
        ),
        ({"masked": True}, False),
        ({"loss_mask": "False", "train": True}, False),
        ({"weight": 1.0, "masked": False, "training": "Yes"}, True),
    ],
)
def test_the_usual_flags_leave_a_turn_out(tmp_path, flag, trains):
    [read] = messages(save(tmp_path / "a.jsonl", [{"messages": [user("a"), assistant("b", **flag), *CHAT]}]))
    assert bool(read[1].get("train", True)) is trains


@pytest.mark.parametrize("flag", [{"weight": 0.5}, {"Loss": "maybe"}, {"train": []}, {"mask": True}])
def test_a_flag_of_unknown_meaning_is_refused(tmp_path, flag):
    with pytest.raises(Refusal, match=f"line 1: message 2 .*{next(iter(flag))}"):
        read_chats(save(tmp_path / "a.jsonl", [{"messages": [user("a"), assistant("b", **flag)]}]))


def test_joined_tables_follow_each_of_their_headers(tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "prompt,completion\na,b\nPROMPT,Completion\nc,d\ncompletion,prompt\nf,e\n"
    )
    assert messages(file) == [[user(q), assistant(a)] for q, a in ("ab", "cd", "ef")]
    file.write_text("prompt,completion,id\na,b,1\nsource,prompt,completion\nweb,c,d\n")
    with pytest.raises(Refusal, match="line 3: this looks like a header"):
        read_chats(file)


def test_a_stray_quote_that_swallows_rows_is_named(tmp_path, capsys):
    text = 'prompt\tcompletion\nSay it\t"Hi\nScreen?\t27"\n'
    (tmp_path / "a.tsv").write_text(text)
    with pytest.raises(Refusal, match='line 2: a " opens a cell of 2 lines'):
        read_chats(tmp_path / "a.tsv")
    (tmp_path / "a.csv").write_text(text.replace("\t", ","))
    assert len(read_chats(tmp_path / "a.csv")) == 1
    assert 'line 2: a " opens a cell of 2 lines' in capsys.readouterr().err
    code = {"prompt": "Code?", "completion": "def f():\n\treturn 1"}
    assert messages(save(tmp_path / "a.tsv", [code])) == [[user("Code?"), assistant(code["completion"])]]


def test_sharegpts_text_and_calls_in_a_row_are_one_turn(tmp_path):
    calls = [{"name": name, "arguments": {}} for name in "fg"]
    turns = [("human", "a"), ("gpt", "b"), *(("function_call", json.dumps(call)) for call in calls)]
    row = {"conversations": [{"from": role, "value": value} for role, value in turns]}
    expected = assistant("b", tool_calls=[{"type": "function", "function": call} for call in calls])
    assert messages(save(tmp_path / "a.jsonl", [row])) == [[user("a"), expected]]


def test_a_flag_on_a_row_leaves_its_turns_out(tmp_path):
    flags = [
        {"weight": 0},
        {"Train": "false"},
        {"masked": True},
        {"weight": 0.5},
        {"loss": 0},
        {"train": True},
    ]
    rows = [LAYOUTS[layout] | flag for layout in ("messages", "text") for flag in flags]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert [chat.messages[-1].get("train", True) for chat in read_chats(file)] == (
        [False] * 3 + [True] * 3
    ) * 2


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (assistant([{"type": "text", "text": "a", "train": False}, {"text": "b"}]), "only a whole turn"),
        (assistant("a", toolCalls=[{"name": "f", "arguments": {}}]), "name it tool_calls"),
        (assistant("a", reasoningContent="r"), "name it reasoning_content"),
        (assistant("a", reasoning_details=[{"text": "r"}]), "put its text in reasoning_content"),
    ],
)
def test_what_would_be_trained_or_dropped_against_its_writers_wish_is_refused(tmp_path, turn, cause):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [user("q"), turn]}))
    with pytest.raises(Refusal, match=cause):
        read_chats(file)
