import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibble as api
from nibble.data import Chat
from nibble.data.template import Template
from nibble.errors import Refusal

TURNS = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "a?"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "b?"},
    {"role": "assistant", "content": "no yes"},
]


def test_the_loss_is_transformers_on_the_answers_and_their_stop_tokens(glm, tmp_path, log_of):
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": TURNS}))
    api.sft(glm, tmp_path / "data.jsonl", tmp_path / "out", steps=1, batch_size=1, model={"device": "cpu"})

    tokenizer = AutoTokenizer.from_pretrained(glm)
    tokens, labels = [], []
    for turn in TURNS:
        answers = turn["role"] == "assistant"
        head, body = (
            tokenizer.encode(f"<|{turn['role']}|>"),
            tokenizer.encode(turn["content"] + "<|end|>" * answers),
        )
        tokens += head + body
        labels += [-100] * len(head) + (body if answers else [-100] * len(body))
    reference = AutoModelForCausalLM.from_pretrained(glm, dtype=torch.float32)
    expected = reference(torch.tensor([tokens]), labels=torch.tensor([labels])).loss
    assert log_of(tmp_path / "out")[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_packed_model_learns_its_answer_and_to_stop(packed_glm, chats, nibble, tmp_path, log_of):
    nibble(
        "sft",
        "--model",
        packed_glm,
        "--data",
        chats,
        "--out",
        tmp_path / "out",
        "--steps",
        15,
        "--set",
        "lr=1e-2",
    )
    log = log_of(tmp_path / "out")
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss_before"] / 2
    assert (
        nibble("generate", "q3", "--model", packed_glm, "--adapter", tmp_path / "out/adapter")
        == "yes no yes\n"
    )


@pytest.mark.parametrize(("given", "copies"), [({}, 1), ({"batch_size": 16}, 16)])
def test_a_lone_chat_is_repeated_only_if_the_run_began_so(glm, tmp_path, log_of, given, copies):
    api.sft(glm, [{"messages": TURNS}], tmp_path, **given)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"given": []}))  # As when 16 was never lowered.
    api.sft(glm, [{"messages": TURNS}], tmp_path, steps=2)
    assert [line["epoch"] for line in log_of(tmp_path)] == [copies, 2 * copies]


def test_micro_batches_do_not_change_the_step(glm, chats, tmp_path, log_of):
    for tokens in (4096, 20):
        api.sft(
            glm, chats, tmp_path / str(tokens), steps=1, micro_batch_tokens=tokens, lora={"dtype": "fp32"}
        )
    assert log_of(tmp_path / "20")[0] == pytest.approx(log_of(tmp_path / "4096")[0], rel=1e-3)


def test_a_template_that_closes_no_turn_still_gets_a_stop(glm, tmp_path):
    folder = shutil.copytree(glm, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>"
        "{% if not enable_thinking %}[/think]{% endif %}{% endif %}"
    )
    shown = Template(folder, {"enable_thinking": False}).show(Chat(TURNS[1:], "here"))
    assert shown.splitlines()[1:] == [
        "<|user|>a?<|assistant|>[/think]⟦yes⟧⟦<|user|>⟧",
        "<|user|>a?<|assistant|>yes<|user|>b?<|assistant|>[/think]⟦no⟧⟦ yes⟧⟦<|user|>⟧",
    ]


def test_show_marks_no_stop_on_a_partial_answer_and_nothing_on_an_untrained_one(glm, nibble, tmp_path):
    messages = [*TURNS[1:2], TURNS[2] | {"train": False}, TURNS[3], TURNS[4] | {"partial": True}]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": messages}))
    shown = nibble("sft", "--model", glm, "--data", tmp_path / "data.jsonl", "--show", 1)
    assert shown.splitlines()[1:] == ["<|user|>a?<|assistant|>yes<|end|><|user|>b?<|assistant|>⟦no⟧⟦ yes⟧"]


def test_an_over_long_example_is_refused_by_line_and_never_cut(glm, chats, tmp_path):
    with pytest.raises(Refusal, match=r"line 11 has 9 tokens, over max_length=8"):
        api.sft(glm, chats, tmp_path / "out", max_length=8)
    assert not (tmp_path / "out").exists()


def test_a_tool_call_is_trained_as_the_template_spells_it(glm, tmp_path):
    folder = shutil.copytree(glm, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ tools[0].name if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for call in m.tool_calls %}@{{ call.name }}{% endfor %}<|end|>.{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    shown = Template(folder, {}).show(Chat([TURNS[1], call], "here", tools=[{"name": "f"}]))
    assert shown.splitlines()[1] == "f<|user|>a?<|end|>.<|assistant|>⟦@⟧⟦f⟧⟦<|end|>⟧"


def test_a_row_longer_than_the_models_positions_is_refused(glm, chats, tmp_path):
    config = shutil.copytree(glm, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8}))
    with pytest.raises(Refusal, match="line 11 has 9 tokens, and the model has 8 positions"):
        api.sft(config.parent, chats, tmp_path / "out")


def test_generate_asks_as_the_adapter_was_trained(glm, chats, nibble, tmp_path, monkeypatch):
    source = "{{ enable_thinking }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    (file := tmp_path / "t.jinja").write_text(source)
    options = {"chat_template": file, "template_options": {"enable_thinking": True}}
    adapter = api.export(glm, api.sft(glm, chats, tmp_path / "out", steps=1, **options), tmp_path / "served")
    asked, real = [], Template.prompt
    monkeypatch.setattr(Template, "prompt", lambda self, m: asked.append(real(self, m)) or asked[-1])
    api.generate(glm, ["a"], max_tokens=1, chat_template=file)
    file.unlink()
    api.generate(glm, ["a"], max_tokens=1, adapter=adapter)
    off = "--set=template_options.enable_thinking=false"
    nibble("generate", "a", "--model", glm, "--adapter", adapter, "--max-tokens=1", off)
    decode = AutoTokenizer.from_pretrained(glm).decode
    assert list(map(decode, asked)) == ["a<|end|>", "Truea<|end|>", "Falsea<|end|>"]
    nibble("export", "--model", glm, "--adapter", adapter, "--out", tmp_path / "merged", "--merge", "bf16")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template.endswith(source)


def test_a_warm_start_under_other_template_options_gets_a_warning(glm, chats, tmp_path, capsys):
    thinking = {"steps": 1, "template_options": {"enable_thinking": True}}
    adapter = api.sft(glm, chats, tmp_path / "first", **thinking)
    api.sft(glm, chats, tmp_path / "same", adapter=adapter, **thinking)
    assert "other template settings" not in capsys.readouterr().err
    api.sft(glm, chats, tmp_path / "other", adapter=adapter, steps=1)
    assert "other template settings" in capsys.readouterr().err
