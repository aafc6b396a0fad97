"""Rows from a list, a `datasets.Dataset` or a data set's folder are those of the same rows in a file."""

import copy
import json
import sys
from pathlib import Path

import datasets
import huggingface_hub.constants
import numpy as np
import pytest
from real_templates import call, say

from nibble.data import read_chats, read_prompts
from nibble.data.sources import open_source
from nibble.errors import Refusal

ASKED = say("user", "Ferry to Åbo?")
CHATS = [
    {"messages": [ASKED, say("assistant", "", tool_calls=[call("ferry", pier="Åbo")])]},
    {"messages": [ASKED, say("assistant", "", tool_calls=[call("clock", zone=2)])]},
    {"messages": [ASKED, say("assistant", "No.", reasoning_content="Ice.")]},
]
PROMPTS = [{"prompt": [say("user", f"{n}+1?")], "answer": n + 1, "hints": ["add"]} for n in range(3)]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def saved(name, rows):
    (file := Path(name)).parent.mkdir(exist_ok=True, parents=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def as_folder(rows):
    saved("json/test.jsonl", rows[:1])
    return str(saved("json/train.jsonl", rows).parent)


def on_disk(rows):
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("disk")
    return "disk"


FORMS = {
    "list": list,
    "dataset": datasets.Dataset.from_list,
    "with JSON columns": lambda rows: datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
    "selected": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]),
    "for numpy": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "transformed": lambda rows: datasets.Dataset.from_dict({"n": [0, 1, 2]}).with_transform(
        lambda batch: {key: [rows[n][key] for n in batch["n"]] for key in rows[0]}
    ),
    "folder": as_folder,
    "saved to disk": on_disk,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_chats_are_those_of_the_file(form):
    found, expected = read_chats(form(CHATS)), read_chats(saved("chats.jsonl", CHATS))
    assert [chat.messages for chat in found] == [chat.messages for chat in expected]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_prompts_are_those_of_the_file(form):
    found, expected = read_prompts(form(PROMPTS)), read_prompts(saved("prompts.jsonl", PROMPTS))
    assert [(p.messages, p.columns) for p in found] == [(p.messages, p.columns) for p in expected]


def test_a_list_is_left_as_it_was_and_may_hold_numpys_numbers():
    rows = [{"prompt": "a?", "Answer": np.int64(1)}, {"prompt": "b?", "answer": 2}]
    before = copy.deepcopy(rows)
    assert [prompt.columns["answer"] for prompt in read_prompts(rows)] == [1, 2]
    assert rows == before


def test_a_split_and_a_slice_follow_the_name():
    folder = as_folder(PROMPTS)
    assert [len(read_prompts(folder + rest)) for rest in ("", ":test", ":train[1:]")] == [3, 1, 2]
    assert len(read_prompts(open_source(folder, "eval_data", "test"))) == 1
    with pytest.raises(Refusal, match=r"Unknown split \"dev\".*'train', 'test'"):
        read_prompts(f"{folder}:dev")
    with pytest.raises(Refusal, match="it has the splits train"):
        read_prompts(f"{on_disk(PROMPTS)}:dev")


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("some-owner/Chats-2.5", ("some-owner/Chats-2.5", None, "train")),
        ("some-owner/sums.v2:test", ("some-owner/sums.v2", None, "test")),
        ("some-owner/sums:main:train[:10%]", ("some-owner/sums", "main", "train[:10%]")),
    ],
)
def test_a_hub_name_goes_to_the_library_with_its_subset_and_split(monkeypatch, name, asked):
    with pytest.raises(Refusal, match=r"no data file some-owner.*does not load as a data set.*Offline"):
        read_prompts(name)
    seen, dataset = [], datasets.Dataset.from_list(PROMPTS)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *given, split: seen.append((*given, split)) or dataset
    )
    assert read_prompts(name)[0].name == f"{name}, row 1"
    assert seen == [asked]


@pytest.mark.parametrize(
    "name", ["chats", "chats.jsonl", "dta/chats.jsnol", "here/chats", "./a/b", "a/b/c", "", Path("dta/chats")]
)
def test_a_mistyped_file_is_refused_without_the_library(monkeypatch, name):
    Path("here").mkdir()
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(Refusal, match=r"there is no data file [\w./]*$"):
        read_chats(name)


def test_a_file_wins_over_a_name_with_a_split():
    as_folder(PROMPTS)
    assert len(read_prompts(str(saved("json:test", PROMPTS[:2])))) == 2


def test_without_the_library_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(Refusal, match="needs nibble's extra `datasets`"):
        read_chats("some-owner/chats")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (list, "data has no prompts"),
        (lambda: ["a?"], "data, row 1: a row must be an object"),
        (lambda: [{"prompt": "a?"}, {"prompt": {"b?"}}], "data, row 2: .* this one has a set"),
        (lambda: [{"prompt": "\ud800"}], "half of a character"),
        (lambda: {"prompt": ["a?"]}, "a list of rows or a datasets.Dataset, not a dict"),
        (lambda: datasets.DatasetDict(dev=datasets.Dataset.from_list(PROMPTS)), "holds the splits dev"),
        (lambda: datasets.Dataset.from_list(PROMPTS).to_iterable_dataset(), r"list\(dataset.take\(N\)\)"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(make, cause):
    with pytest.raises(Refusal, match=cause):
        read_prompts(make())
