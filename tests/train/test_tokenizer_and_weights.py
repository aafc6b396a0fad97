"""The tokenizer is checked against the weights."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import nibble
from nibble.checkpoint import Checkpoint
from nibble.data import read_chats
from nibble.data.settings import RowSettings
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.train.template import training_template, untrained_tokens

ROWS = [{"prompt": f"q{n}", "completion": "yes"} for n in range(4)]


@pytest.fixture
def folder(glm, tmp_path):
    return shutil.copytree(glm, tmp_path / "model")


def add_tokens(folder, tokens, special):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=special)
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids(tokens)


def change_head(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights["lm_head.weight"])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def as_a_base_model(folder):
    """Its files name the end of a document, and the template's stop is one of many rows that never moved."""
    [end_of_text] = add_tokens(folder, ["<|endoftext|>"], special=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end_of_text]}))
    change_head(folder, lambda head: head[280:].copy_(head[0] + 0.001 * torch.randn_like(head[280:])))
    return end_of_text


@pytest.mark.parametrize("special", [False, True])
def test_a_token_beyond_the_embedding_is_refused_by_name_where_it_is_used(folder, special):
    add_tokens(folder, [f"<new{n}>" for n in range(70)], special)
    [fine, faulty] = read_chats([ROWS[0], {"prompt": "q", "completion": "a <new69>"}])
    assert len(list(Template(folder, {}).examples(fine))) == 1
    with pytest.raises(Refusal, match=r"row 2: the token '<new69>' has the id 3\d\d, .* has 320 rows"):
        list(Template(folder, {}).examples(faulty))


def test_a_users_special_token_reaches_the_reward_and_the_templates_do_not(folder):
    opened, closed = add_tokens(folder, ["<answer>", "<|done|>"], special=True)
    template = Template(folder, {})
    tokens = [opened, *template.encode("7<|user|><|system|>"), closed, template.end_of_turn]
    assert template.decode(tokens) == template.read(tokens, None).message["content"] == "<answer>7<|done|>"


def test_ids_beyond_the_tokenizer_are_never_sampled(folder):
    known = Template(folder, {}).known_tokens
    expected = nibble.generate(folder, ["yes"], max_tokens=8)
    change_head(folder, lambda head: head[known:].mul_(50))
    assert nibble.generate(folder, ["yes"], max_tokens=8) == expected != [[""]]


@pytest.mark.parametrize("row", [lambda head: 0, lambda head: head[300], lambda head: head.mean(0)])
def test_a_row_that_is_nothing_a_twin_or_the_mean_is_untrained(folder, row):
    assert untrained_tokens(Checkpoint.open(folder), [0, 1]) == set()
    change_head(folder, lambda head: head.__setitem__(0, row(head)))
    assert untrained_tokens(Checkpoint.open(folder), [0, 1]) == {0}


def test_turns_end_with_a_stop_that_the_base_can_write(folder, capsys):
    stop = as_a_base_model(folder)
    template = training_template(folder, RowSettings())
    assert "never learned to write <|end|>" in capsys.readouterr().err
    for each in (template, Template(folder, **template.arguments)):
        assert [example.completion[-1] for example in each.examples(read_chats(ROWS)[0])] == [stop]
    assert training_template(folder, RowSettings(replace_untrained_stop=False)).end_of_turn == 0


@pytest.mark.slow
def test_two_process_ranks_say_once_what_both_find(folder, tmp_path):
    as_a_base_model(folder)
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "yes", "completion": "no", "mood": 1}')
    command = [sys.executable, "-m", "nibble", "sft", "--model", folder, "--data", rows, "--steps=1"]
    command += ["--out", tmp_path / "run", "--gpus=2", "--set=model.device=cpu"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert (said.count("never learned to write"), said.count("are not trained on: 'mood'")) == (1, 1)


def test_a_model_with_no_template_takes_text_and_no_chats(folder):
    (folder / "chat_template.jinja").unlink()
    [chat] = read_chats([{"text": "yes no"}])
    assert training_template(folder, RowSettings(), [chat]).show(chat).endswith("⟦yes⟧⟦ no⟧⟦<|end|>⟧")
    with pytest.raises(Refusal, match="has no chat template"):
        training_template(folder, RowSettings(), read_chats(ROWS))


def test_a_run_on_such_a_base_learns_to_stop(folder, tmp_path):
    as_a_base_model(folder)
    adapter = nibble.sft(folder, ROWS, tmp_path / "out", steps=25, batch_size=4, lr=1e-2, lora={"rank": 4})
    assert nibble.generate(folder, ["q0", "q1"], adapter=adapter, max_tokens=20) == [["yes"], ["yes"]]
