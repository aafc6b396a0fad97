"""Reasoning is trained where the model would write it: straight after the prompt that a server builds."""

import re

import pytest
import real_templates as real
from real_templates import say, texts
from transformers.utils.chat_template_utils import render_jinja_template

from nibble.data import Chat, read_prompts
from nibble.data.template import Template
from nibble.errors import Refusal

ASKED, ANSWER = say("user", "Pier?"), say("assistant", "North.")
REASONED = ANSWER | {"reasoning_content": "It is lit."}
END = "<\uff5cend▁of▁sentence\uff5c>"
THINKERS = [name for name in real.NAMES if re.search("think|reasoning", real.source(name), re.I)]


def served(name, thinks):
    options = {"enable_thinking": thinks, "thinking": thinks, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template(
        [[ASKED]], None, None, real.source(name), add_generation_prompt=True, **options
    )[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", THINKERS)
def test_every_real_template_has_one_open_block_or_refuses(model_of, name):
    has_switch = served(name, True) != served(name, False)
    for thinks in (True, False):
        template = Template(model_of(name), {"enable_thinking": thinks})
        try:
            [(prompt, trained)] = texts(template, Chat([ASKED, REASONED], "here"))
        except Refusal as refusal:
            assert "reasoning" in str(refusal)
            assert not (thinks and real.SUPPORTED.match(name) and "<think>" in real.source(name))
            continue
        assert thinks or not has_switch
        assert prompt == served(name, thinks)
        before, after = (prompt + trained).rpartition("Pier?")[2].split("It is lit.")
        assert "It is lit." in trained and "North." in after
        assert "</think>" not in before and "<think>" not in after
        assert before.count("<think>") == after.count("</think>") <= 1


@pytest.mark.parametrize("name", ["deepseekv3_v5", "deepseekv3_v6"])
@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_deepseek_reasons_in_the_block_that_its_prompt_opens(model_of, name, switch):
    on, off = (Template(model_of(name), {switch: thinks}) for thinks in (True, False))
    inline = say("assistant", "<think>\nIt is lit.\n</think>\n\nNorth.")
    for turn in (REASONED, inline):
        assert texts(on, Chat([ASKED, turn], "")) == [(served(name, True), f"It is lit.</think>North.{END}")]
        with pytest.raises(Refusal, match=r"set template_options\.thinking=true"):
            texts(off, Chat([ASKED, turn], ""))
    assert texts(on, Chat([ASKED, ANSWER], "")) == [(served(name, True), f"</think>North.{END}")]
    assert texts(off, Chat([ASKED, ANSWER], "")) == [(served(name, False), f"North.{END}")]
    assert texts(on, Chat([ASKED, REASONED] * 2, ""))[1][0].count("It is lit.") == 0
    assert (on.options["thinking"], on.arguments["options"]) == (True, {switch: True})


def test_a_prompt_that_asks_for_no_effort_gets_no_reasoning(model_of):
    folder, chat = model_of("mistral_medium_3_5"), Chat([ASKED, REASONED], "")
    with pytest.raises(Refusal, match="reasoning_effort=high"):
        texts(Template(folder, {"enable_thinking": True}), chat)
    assert texts(Template(folder, {"reasoning_effort": "high"}), chat)[0][1].startswith("[THINK]It is lit.")


@pytest.mark.parametrize(("name", "options"), [("qwen3_6", None), ("deepseekv3_v5", {"thinking": False})])
def test_each_row_is_written_with_its_own_options(written, name, options):
    plain, reasoned = {"messages": [ASKED, ANSWER]}, {"messages": [ASKED, REASONED]}
    own = reasoned | {"chat_template_kwargs": '{"enable_thinking": true}'}
    apart = [written(name, plain), written(name, reasoned, options={"enable_thinking": True})]
    assert written(name, plain, own, plain, options=options) == "\n".join([*apart, apart[0]])


def test_rl_asks_with_a_rows_options(model_of):
    [prompt] = read_prompts([{"prompt": "Pier?", "chat_template_kwargs": {"enable_thinking": True}}])
    template = Template(model_of("qwen3_6"), {"enable_thinking": False}).with_options(prompt.options)
    assert template.tokenizer.decode(template.prompt(prompt.messages)) == served("qwen3_6", True)


@pytest.mark.parametrize("options", [{"enable_thinking": "false"}, {"chat_template": "a"}, {"tools": []}, 3])
def test_options_that_a_row_cannot_mean_are_refused(written, options):
    with pytest.raises(Refusal, match=r"line 1: .*chat_template_kwargs"):
        written("qwen3", {"messages": [ASKED, ANSWER], "chat_template_kwargs": options})
