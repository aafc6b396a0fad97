"""A file past the size that is held in memory gives the rows, the order and the digest of a small one."""

import io
import json
import tracemalloc

import pytest

from nibble.data import formats, read_chats, read_prompts, shelf
from nibble.data.chats import open_chats
from nibble.data.prompts import open_prompts
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.tasks.user import UserTask
from nibble.train import fitting
from nibble.train.rl.prompts import RlData
from nibble.train.settings import RlSettings, SftSettings
from nibble.train.sft.data import SftData


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(shelf, "MOST_IN_MEMORY", 2000)
    monkeypatch.setattr(formats, "WINDOW", 50)
    monkeypatch.setattr(fitting, "SAMPLE_BYTES", 4000)
    monkeypatch.setattr(fitting, "LARGEST_BYTES", 400)


@pytest.fixture(scope="module")
def template(glm):
    return Template(glm, {})


def rows(count, **others):
    made = [{"prompt": f"q{n}", "completion": "yes"} for n in range(count)]
    for place, text in others.items():
        made[int(place[1:])]["prompt"] = text
    return made


def saved(file, rows):
    file.write_text(
        json.dumps(rows) if file.suffix == ".json" else "".join(json.dumps(row) + "\n" for row in rows)
    )
    return file


def whole(monkeypatch, make):
    with monkeypatch.context() as patch:
        patch.setattr(shelf, "MOST_IN_MEMORY", 10**9)
        return make()


def test_chats_are_those_of_a_file_that_is_held_whole(template, tmp_path, monkeypatch):
    file = saved(tmp_path / "a.jsonl", rows(600))
    lazy = SftData(open_chats(file, None, {}), template, SftSettings())
    held = whole(monkeypatch, lambda: SftData(read_chats(file), template, SftSettings()))
    assert not isinstance(lazy.chats, list)
    assert (list(lazy.chats), lazy.held_out, lazy.digest) == (held.chats, held.held_out, held.digest)
    assert held.longest <= lazy.longest <= 2 * held.longest


def test_prompts_are_too(template, tmp_path, monkeypatch):
    def data(prompts):
        return RlData(UserTask(lambda completions, **_: [0], prompts), template, RlSettings(), 4096)

    file = saved(tmp_path / "a.jsonl", rows(600))
    lazy, held = data(open_prompts(file, None, {})), whole(monkeypatch, lambda: data(read_prompts(file)))
    assert not isinstance(lazy.prompts, list)
    assert (list(lazy.prompts), lazy.held_out, lazy.digest) == (held.prompts, held.held_out, held.digest)


def test_long_rows_are_found_by_their_size_and_many_are_estimated(template, tmp_path, capsys):
    file = saved(tmp_path / "a.jsonl", rows(600, n7="x" * 200))
    data = SftData(open_chats(file, None, {}), template, SftSettings(max_length=100, held_out=0))
    assert "1 of 600 rows is too long" in capsys.readouterr().err
    assert max(len(example.prompt) for [example] in data.chats) < 10
    saved(file, rows(600, **{f"n{n}": f"{n:<200}" for n in range(0, 600, 2)}))
    with pytest.raises(Refusal, match=r"About 300 of 600 rows are too long"):
        SftData(open_chats(file, None, {}), template, SftSettings(max_length=100))


def test_refuse_finds_a_long_row_that_is_not_among_the_largest(template, tmp_path):
    large = {f"n{n}": "yes" + " yes" * 80 for n in range(9)}  # Of few tokens.
    file = saved(tmp_path / "a.jsonl", rows(600, n500="x" * 120, **large))
    with pytest.raises(Refusal, match="line 501 has 124 tokens"):
        SftData(open_chats(file, None, {}), template, SftSettings(max_length=100, too_long="refuse"))


def test_a_fault_that_shows_late_leaves_its_row_out_and_no_step_short(glm, tmp_path, capsys):
    source = "{% for m in messages %}{{ raise_exception('no') if m.content == 'q1' }}"
    source += "{{ m.content }}<|end|>{% endfor %}"
    file = saved(tmp_path / "a.jsonl", rows(600))
    data = SftData(open_chats(file, None, {}), Template(glm, {}, source), SftSettings(held_out=0))
    assert len([chat for chat in data.chats if chat]) == 600
    assert "line 2: the chat template refuses it: no. The row is left out" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_memory_does_not_hold_the_text(tmp_path, suffix):
    file = saved(
        tmp_path / f"a.{suffix}", [{"prompt": f"{n:<2000}", "completion": "yes"} for n in range(4000)]
    )
    tracemalloc.start()
    chats = open_chats(file, None, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 2
    assert (chats[0].messages[0]["content"].strip(), chats[-1].messages[0]["content"].strip()) == (
        "0",
        "3999",
    )


@pytest.mark.parametrize("indent", [None, 1])
def test_a_fault_far_into_a_json_file_is_placed_as_python_places_it(tmp_path, indent):
    text = json.dumps(rows(40), indent=indent).replace('"q30"', "q30")
    with pytest.raises(json.JSONDecodeError) as theirs:
        json.loads(text)
    (file := tmp_path / "a.json").write_text(text)
    line = f"line {theirs.value.lineno}, " * bool(indent)
    with pytest.raises(Refusal, match=rf"\(row 31\): .* at {line}column {theirs.value.colno}$"):
        read_chats(file)


def test_no_room_for_the_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf.tempfile, "TemporaryFile", lambda buffering: io.FileIO("/dev/full", "r+"))
    with pytest.raises(Refusal, match="No space left on device; set TMPDIR"):
        open_chats(saved(tmp_path / "a.jsonl", rows(600)), None, {})
