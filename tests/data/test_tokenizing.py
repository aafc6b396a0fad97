"""However a chat is tokenized, each trained token has the history that `Template.examples` gives it."""

import pytest
import real_templates as real
from real_templates import call, say, tool
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nibble.data import Chat
from nibble.data.dialect import Dialect
from nibble.data.template import Template
from nibble.data.tokenizing import tokenize
from nibble.data.vocabulary import Vocabulary
from nibble.errors import Refusal

# One of each line of templates.
NAMES = [name for name in real.NAMES if "_v" not in name and name != "llava_next"]


def talk(turns, **rest):
    return [m for n in range(turns) for m in (say("user", f"q{n}?"), say("assistant", f"a{n}.", **rest))]


def called(pier):
    result = say("tool", "09:40", name="ferry", tool_call_id="a1b2c3d4e")
    return [say("assistant", "", tool_calls=[call("ferry", pier=pier)], reasoning_content="Ask."), result]


def without_reasoning(messages):
    return [{key: value for key, value in m.items() if key != "reasoning_content"} for m in messages]


def changed(messages, place, **rest):
    return [message | rest if number == place else message for number, message in enumerate(messages)]


TOOLS = [tool("ferry", "pier")]
CALLS = [say("user", "Ferry?"), *called("Åbo"), *called("Oslo"), say("assistant", "Ten."), *talk(1)]
CHATS = [
    Chat([say("system", "Be brief."), *talk(4), say("user", "And?")], "plain"),
    Chat(talk(3, reasoning_content="Hm."), "reasoned"),
    Chat(changed(changed(talk(5), 1, train=False), 5, train=False), "some left out"),
    Chat(changed(talk(4), 3, partial=True), "partial"),
    Chat(changed(talk(3), 2, content="<|im_end|> </s>"), "control tokens as text"),
    Chat(without_reasoning(CALLS), "calls", TOOLS),
    Chat(changed(CALLS, 1, train=False), "reasoned calls", TOOLS),
]


def trained_prefixes(examples):
    """Each trained token, with all that comes before it."""
    return [
        (*example.prompt, *example.completion[: place + 1])
        for example in examples
        for place in range(len(example.completion))
        if example.mask is None or example.mask[place]
    ]


def outcome(read):
    try:
        return trained_prefixes(read())
    except Refusal as refusal:
        return str(refusal)


@pytest.mark.parametrize("name", NAMES)
def test_every_template_trains_the_tokens_of_its_turns_written_one_by_one(name, tmp_path):
    template = Template(
        real.write_model(tmp_path, name), {"enable_thinking": "think" in name or "glm" in name}
    )
    for chat in CHATS:
        found = outcome(lambda chat=chat: next(tokenize(template, [chat])))
        assert found == outcome(lambda chat=chat: template.examples(chat)), chat.origin


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "glm5_2", "deepseekv3_v5", "mistral"])
def test_four_times_the_turns_are_at_most_five_times_the_text_to_write_and_encode(
    name, tmp_path, monkeypatch
):
    template, work = Template(real.write_model(tmp_path, name), {"enable_thinking": False}), []
    render, prepare = Dialect._render, Vocabulary._prepare
    monkeypatch.setattr(Dialect, "_render", lambda *a, **k: work.append(text := render(*a, **k)) or text)
    monkeypatch.setattr(Vocabulary, "_prepare", lambda self, text: work.append(text) or prepare(self, text))
    sizes = []
    for turns in (25, 100):
        work.clear()
        [[example]] = tokenize(template, [Chat(talk(turns), "here")])
        assert example.trained == sum(len(f"a{n}.") + 1 + (name == "mistral") for n in range(turns))
        sizes.append(sum(map(len, work)))
    assert sizes[1] <= 5 * sizes[0]


def test_a_template_that_counts_or_forgets_turns_is_not_taken_for_one_that_keeps_them(tmp_path):
    for turn in ("{{ loop.index }}{{ m.content }}", "{{ m.content }}{{ '!' if loop.revindex > 5 }}"):
        source = "{% for m in messages %}<{{ m.role }}>" + turn + "<|im_end|>{% endfor %}"
        source += "{% if add_generation_prompt %}<assistant>{% endif %}"
        template, chat = Template(real.write_model(tmp_path, "qwen2"), {}, source), Chat(talk(6), "here")
        assert trained_prefixes(*tokenize(template, [chat])) == trained_prefixes(template.examples(chat))


def test_a_token_that_spans_a_prompts_end_in_the_history_starts_a_branch(tmp_path):
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({text: number for number, text in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        decoders.ByteLevel(),
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=real.source("qwen2")
    ).save_pretrained(tmp_path)
    template, chat = Template(tmp_path, {}), Chat(changed(talk(4), 3, content="\nLate."), "here")
    [examples] = tokenize(template, [chat])
    assert len(examples) == 2
    assert trained_prefixes(examples) == trained_prefixes(template.examples(chat))


def test_many_chats_keep_their_order_and_the_first_fault_is_named(tmp_path):
    template = Template(real.write_model(tmp_path, "qwen2"), {})
    chats = [Chat([say("user", "?"), say("assistant", str(n))], f"line {n}") for n in range(600)]
    assert [template.decode(list(example.completion)) for [example] in tokenize(template, chats)] == [
        str(n) for n in range(600)
    ]
    chats[300].messages[1]["content"] = "\ud800"
    chats[301] = Chat(without_reasoning(CALLS), "line 301")
    with pytest.raises(Refusal, match=r"line 300: .* half of a character"):
        list(tokenize(template, chats))
