import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import nibble
from nibble.cli import app
from nibble.system.terminal import inert


def chat(model, typed, *options):
    arguments = ["chat", "--model", model, "--max-tokens", 6, *options]
    return CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)


def test_each_answer_is_what_transformers_gives_for_the_conversation_so_far(glm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(glm, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(glm)
    padding = list(range(len(tokenizer), model.config.vocab_size))
    messages, expected = [{"role": "system", "content": "no"}], ""
    for text in ("yes", "no\nyes"):
        messages.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        )
        drawn = model.generate(**prompt, max_new_tokens=6, do_sample=False, suppress_tokens=padding)
        drawn = drawn[0, prompt.input_ids.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(drawn, skip_special_tokens=True)})
        expected += messages[-1]["content"] + "\n"
    result = chat(glm, "\ufeffyes\r\n\r\nno\\\r\nyes".encode(), "--system", "no")
    assert result.stdout_bytes.decode() == expected
    assert "cut off at max_tokens" in result.stderr


def test_an_adapter_answers_as_in_generate_and_turns_can_be_taken_back(glm, tmp_path):
    turns = [{"role": "user", "content": "yes"}, {"role": "assistant", "content": "no no"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    adapter = nibble.sft(glm, tmp_path / "chats.jsonl", tmp_path / "sft", steps=3, lr=0.01, batch_size=1)
    [[answer]] = nibble.generate(glm, ["yes"], adapter=adapter, max_tokens=6)
    assert [[answer]] != nibble.generate(glm, ["yes"], max_tokens=6)
    result = chat(glm, "yes\n/undo\nyes\n/reset\nyes\n/exit\nyes\n", "--adapter", adapter)
    assert result.stdout_bytes.decode() == f"{answer}\n" * 3


def test_a_conversation_that_outgrows_the_model_or_is_not_text_is_refused(glm, tmp_path):
    short = shutil.copytree(glm, tmp_path / "short")
    config = json.loads((short / "config.json").read_text())
    (short / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32}))
    with pytest.raises(nibble.Refusal, match=r"the model has 32 positions$"):
        chat(short, "yes\n" * 9)
    with pytest.raises(nibble.Refusal, match="line 1 of the input is not UTF-8"):
        chat(short, "yes\n".encode("utf-16"))


def test_a_terminal_is_shown_escape_sequences_and_does_not_obey_them():
    assert inert("é\tb\n\x1b[2J\r\x9b") == "é\tb\n\\x1b[2J\\r\\x9b"
