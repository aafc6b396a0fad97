"""What another program answers with an export. The servers' tests are in servers/."""

import json
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import trained_chat
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from trained_chat import ANSWERS, CHAT
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import nibble as api
from nibble.checkpoint.adapter import WEIGHTS, load_adapter, save_adapter
from nibble.checkpoint.chat_files import with_defaults
from nibble.checkpoint.convert import dequantize_checkpoint
from nibble.data.template import Template
from nibble.errors import Refusal


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    base, adapter = trained_chat.train(folder, "qwen3_moe", packed=True, experts="shared-outer")
    assert api.generate(base, list(ANSWERS), adapter=adapter, temperature=0) == [
        [a] for a in ANSWERS.values()
    ]
    return base, adapter


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def prompt_of(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize("merge", ["bf16", "fp32", "nvfp4"])
def test_transformers_gives_a_merges_answers_and_stops(trained, nibble, tmp_path, merge):
    flags = ["--rounding=stochastic"] * (merge == "nvfp4")
    nibble("export", "--adapter", trained[1], "--out", out := tmp_path / "out", "--merge", merge, *flags)
    if merge == "nvfp4":
        dequantize_checkpoint(out, out := tmp_path / "plain")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert model.dtype == (torch.float32 if merge == "fp32" else torch.bfloat16)
    assert prompt_of(out) == "<|end|><|user|>Hello<|assistant|>"
    assert prompt_of(out, enable_thinking=True) == prompt_of(trained[0]) != prompt_of(out)
    for question, answer in ANSWERS.items():
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(tokens) == f"{answer}<|tool|>"


def test_the_script_in_a_peft_exports_card_gives_the_answer_and_stops(trained, tmp_path, capsys):
    out = api.export(adapter=trained[1], out=tmp_path / "out")
    capsys.readouterr()
    exec(trained_chat.blocks(out)[0], found := {})
    assert capsys.readouterr().out == "good day\n"
    assert found["tokens"][-1] == found["tokenizer"].eos_token_id == 4 and len(found["tokens"]) == 3
    assert prompt_of(out) == "<|end|><|user|>Hello<|assistant|>"
    assert ModelCard.load(out / "README.md").data.library_name == "peft"


def test_an_adapter_that_stores_no_template_gets_the_options_of_its_release(trained, tmp_path):
    save_adapter(tmp_path / "old", replace(load_adapter(trained[1]), template=None))
    out = api.export(trained[0], tmp_path / "old", tmp_path / "out", merge="bf16")
    assert "Think" not in prompt_of(out)
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [4, 0]}


def test_a_template_of_the_run_replaces_each_of_the_bases(trained, tmp_path):
    base = shutil.copytree(trained[0], tmp_path / "base")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    source = "{{ greeting }}" + trained_chat.TEMPLATE
    arguments = Template(base, {"greeting": "Hi. ", "enable_thinking": False}, source).arguments
    save_adapter(tmp_path / "own", replace(load_adapter(trained[1]), template=arguments))
    for name, options in {"merged": {"merge": "bf16"}, "served": {"consumer": "vllm"}}.items():
        out = api.export(base, tmp_path / "own", tmp_path / name, **options)
        assert prompt_of(out, tools=[{"name": "a"}]) == "Hi. <|end|><|user|>Hello<|assistant|>"


@pytest.mark.parametrize("value", [False, 1e-5, 'it\'s "so" %} {{ \\n\n😀', [1, {"a": {"b": None}}]])
def test_any_option_comes_through_a_template_as_it_was(value):
    def render(template, **options):
        return render_jinja_template([CHAT], chat_template=template, **options)[0]

    template = "\n  {% macro show() %}{{ option | tojson }}{% endmacro %}{{ show() }}"
    assert render(with_defaults(template, {"option": value}, {})) == render(template, option=value)


def test_a_base_that_was_typed_as_a_relative_path_is_found_from_elsewhere(trained, tmp_path, monkeypatch):
    shutil.copytree(trained[0], tmp_path / "work/nvfp4")
    save_adapter(adapter := tmp_path / "work/run/adapter", replace(load_adapter(trained[1]), base="nvfp4"))
    monkeypatch.chdir(tmp_path)
    out = api.export(adapter="work/run/adapter", out="out", consumer="sglang")
    assert load_adapter(out).base == str(tmp_path / "work/nvfp4")
    shutil.rmtree(tmp_path / "work/nvfp4")
    with pytest.raises(Refusal, match="trained on nvfp4, which is not there; give its base as --model"):
        api.export(adapter=adapter, out="other")


def test_a_servers_export_has_a_pair_for_each_expert_unless_asked(trained, tmp_path):
    plain = api.export(*trained, tmp_path / "plain", consumer="sglang")
    assert all(factor.ndim == 2 for factor in load_file(plain / WEIGHTS).values())
    compact = api.export(*trained, tmp_path / "compact", consumer="sglang", keep_shared=True)
    flagged = ["--experts-shared-outer-loras" in trained_chat.launch_command(out) for out in (plain, compact)]
    assert flagged == [False, True]
    with pytest.raises(Refusal, match="needs --for sglang"):
        api.export(*trained, tmp_path / "other", consumer="vllm", keep_shared=True)


def test_real_templates_write_the_trained_prompt_with_no_options():
    def render(template, **options):
        tokens = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
        return render_jinja_template([CHAT], chat_template=template, **tokens, **options)[0]

    folder, changed = Path(find_spec("trl").origin).with_name("chat_templates"), 0
    for text in (file.read_text(encoding="utf-8") for file in sorted(folder.glob("*.jinja"))):
        if "thinking" in text and "strftime_now" not in text:
            options = {"enable_thinking": False, "thinking": True}
            assert render(with_defaults(text, options, {})) == render(text, **options)
            changed += render(text, **options) != render(text)
    assert changed >= 5


def test_a_stop_token_that_stood_in_for_the_templates_ends_the_answer(trained, tmp_path):
    """Training takes another where the head's row for the template's own was never trained."""
    adapter = load_adapter(trained[1])
    save_adapter(tmp_path / "own", replace(adapter, template=adapter.template | {"end_of_turn": 1}))
    out = api.export(trained[0], tmp_path / "own", tmp_path / "out", merge="bf16")
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"][0] == 1
    assert AutoTokenizer.from_pretrained(out).eos_token_id == 1
