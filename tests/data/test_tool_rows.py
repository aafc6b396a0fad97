"""Every way to store tools, calls and results trains what transformers writes for the chat."""

import json

import pytest
import real_templates as real
from real_templates import say
from transformers import AutoTokenizer

from nibble.data import read_chats, read_prompts
from nibble.data.template import Template
from nibble.errors import Refusal

PARAMETERS = {"type": "object", "properties": {"pier": {"type": "string"}}, "required": ["pier"]}
FLAT = {"name": "ferry", "description": "Finds the next boat.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FLAT}]
ARGUMENTS = {"pier": "Åbo's"}
CALL = {"name": "ferry", "arguments": ARGUMENTS}
ASKED, RESULT, ANSWER = say("user", "Next ferry?"), say("tool", "09:40"), say("assistant", "Before ten.")


def calling(*calls, text=""):
    return say("assistant", text, tool_calls=list(calls))


def call_to(pier, number=None, name="ferry"):
    call = {"type": "function", "function": {"name": name, "arguments": {"pier": pier}}}
    return call | {"id": number} if number else call


def around(*middle, tools=TOOLS):
    return {"messages": [ASKED, *middle, ANSWER], "tools": tools}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


REFERENCE = around(calling(call_to("Åbo's")), RESULT)
IN_TAGS = [
    ("human", "Next ferry?"),
    ("gpt", f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n"),
    ("tool", "<tool_response>\n09:40\n</tool_response>\n"),
    ("gpt", "Before ten."),
]
HERMES_SYSTEM = (
    f"Functions are listed between <tools> </tools> tags. Here they are:\n<tools>\n{TOOLS}\n</tools>\n"
    'Put each call in <tool_call> tags, like so:\n<tool_call>\n{"name": <name>}\n</tool_call>'
).replace("Here they are:", "")
FORMS = {
    "OpenAI's functions": {
        "functions": [FLAT],
        "messages": [ASKED, say("assistant", None, function_call=CALL), say("function", "09:40"), ANSWER],
    },
    "OpenAI's Responses": around(
        {"type": "function_call", "call_id": "x", "name": "ferry", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "x", "output": "09:40"},
        tools=[{"type": "function", **FLAT}],
    ),
    "ms-swift": around(
        say("tool_call", json.dumps(CALL)), say("tool_response", "09:40"), tools=json.dumps(TOOLS)
    ),
    "a call's keys in its message": around({"role": "tool_call", **CALL}, RESULT),
    "Anthropic": around(
        say("assistant", [{"type": "tool_use", "id": "x", "name": "ferry", "input": ARGUMENTS}]),
        say(
            "user",
            [{"type": "tool_result", "tool_use_id": "x", "content": [{"type": "text", "text": "09:40"}]}],
        ),
        tools=[{"name": "ferry", "description": FLAT["description"], "input_schema": PARAMETERS}],
    ),
    "Gemini": {
        "tools": [{"functionDeclarations": [FLAT]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Next ferry?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "ferry", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "ferry", "response": "09:40"}}]},
            {"role": "model", "parts": [{"text": "Before ten."}]},
        ],
    },
    "Hermes": {"tools": json.dumps(TOOLS), "conversations": sharegpt(("system", HERMES_SYSTEM), *IN_TAGS)},
    "Hermes with no column": {"conversations": sharegpt(("system", HERMES_SYSTEM), *IN_TAGS)},
    "Hermes with results from the user": {
        "tools": TOOLS,
        "conversations": sharegpt(*((role.replace("tool", "human"), text) for role, text in IN_TAGS)),
    },
    "LangChain's args": around(calling({"name": "ferry", "args": ARGUMENTS}), RESULT),
    "each call as JSON text": around(calling(json.dumps(CALL | {"id": "x"})), RESULT),
    "arguments encoded twice": around(
        calling(CALL | {"arguments": json.dumps(json.dumps(ARGUMENTS))}), RESULT
    ),
    "a schema with no wrapping": around(*REFERENCE["messages"][1:3], tools=[FLAT]),
    "parameters as JSON text": around(
        *REFERENCE["messages"][1:3], tools=[FLAT | {"parameters": json.dumps(PARAMETERS)}]
    ),
}


def unmarked(text):
    return text.replace("⟦", "").replace("⟧", "")


def test_the_reference_is_what_transformers_writes(written, model_of):
    tokenizer = AutoTokenizer.from_pretrained(model_of("qwen2_5"))
    whole = tokenizer.apply_chat_template(REFERENCE["messages"], tools=TOOLS, tokenize=False)
    assert unmarked(written("qwen2_5", REFERENCE)) == whole.rstrip()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm5_2"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_the_tokens_of_the_reference(written, name, form):
    assert written(name, FORMS[form]) == written(name, REFERENCE)


def test_glaive_is_read_from_its_two_texts(written):
    row = {
        "system": "SYSTEM: You sell tickets with access to the following functions. Use them if required -\n"
        + json.dumps(FLAT, indent=4),
        "chat": "USER: Next ferry?\n\n\nASSISTANT: <functioncall> "
        + f"""{{"name": "ferry", "arguments": '{json.dumps(ARGUMENTS)}'}} <|endoftext|>\n\n\n"""
        + "FUNCTION RESPONSE: 09:40\n\n\nASSISTANT: Before ten. <|endoftext|>\n\n\n",
    }
    assert written("qwen3", row) == written("qwen3", REFERENCE | {"system": "You sell tickets."})


def test_xlams_hints_become_a_json_schema():
    hints = {
        "type": {"type": "str", "description": "Of boat."},
        "seats": {"type": "List[int], optional"},
        "speed": {"type": "float", "default": 1.5},
    }
    row = {
        "query": "Go.",
        "tools": json.dumps([FLAT | {"parameters": hints}]),
        "answers": json.dumps([CALL] * 2),
    }
    [chat] = read_chats([row])
    assert chat.messages == [say("user", "Go."), calling(call_to("Åbo's"), call_to("Åbo's"))]
    properties = {
        "type": {"type": "string", "description": "Of boat."},
        "seats": {"type": "array", "items": {"type": "integer"}},
        "speed": {"type": "number", "default": 1.5},
    }
    parameters = {"type": "object", "properties": properties, "required": ["type"]}
    assert chat.tools == [{"type": "function", "function": FLAT | {"parameters": parameters}}]


def test_hermes_keeps_the_rest_of_its_system_text_and_its_tags_where_the_template_has_none(written):
    row = {"conversations": sharegpt(("system", f"Sail safely. {HERMES_SYSTEM}\nBe brief."), *IN_TAGS)}
    assert written("qwen3", row) == written("qwen3", REFERENCE | {"system": "Sail safely.\n\nBe brief."})
    assert f"⟦{IN_TAGS[1][1]}" in written("smollm2", row | {"tools": TOOLS})


def test_an_answer_that_only_speaks_of_tags_stays_text(written):
    text = f"Write <tool_call>{json.dumps(CALL)}</tool_call> to call."
    assert f"⟦{text}" in written("glm5_2", {"prompt": "How?", "completion": text})


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_results_are_put_in_the_order_of_their_calls(written, model_of, key):
    calls = calling(*(call_to(name, name if key != "name" else None, name) for name in "abc"))
    a, b, c = (say("tool", f"of {name}", **{key: name}) for name in "abc")
    assert written("qwen3", around(calls, c, a, b)) == written("qwen3", around(calls, a, b, c))
    template = Template(model_of("qwen3"), {})
    asked = template.decode(template.prompt([ASKED, calls, c, a, b], TOOLS))
    assert asked.index("of a") < asked.index("of b") < asked.index("of c")


@pytest.mark.parametrize(("ids", "cause"), [("b", "call 1 of message 2 has no result"), ("az", "the id 'z'")])
def test_results_that_would_answer_the_wrong_call_are_refused(written, ids, cause):
    results = [say("tool", "9", tool_call_id=number) for number in ids]
    with pytest.raises(Refusal, match=f"line 1: .*{cause}"):
        written("qwen3", around(calling(call_to("x", "a"), call_to("y", "b")), *results))


def test_a_turn_that_a_log_split_into_messages_is_one_turn(written):
    first, second = call_to("x"), call_to("y")
    apart = around(say("assistant", "Wait."), calling(first), calling(second), RESULT, RESULT)
    assert written("qwen3", apart) == written(
        "qwen3", around(calling(first, second, text="Wait."), RESULT, RESULT)
    )


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            "{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.name }}#{{ c.id }}",
            "ferry#call00001",
        ),
        ("{{ c.id }}", "functions.ferry:0"),
    ],
)
def test_a_template_that_needs_ids_of_a_form_gets_them(written, call, expected):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}"
        + call
        + "{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
        + "{{ '<|im_start|>' if add_generation_prompt }}"
    )
    text = written("smollm2", REFERENCE, source=source)
    assert f"⟦{expected}{{" in text
    assert f"{expected.rpartition('#')[2]}09:40" in text


def test_a_thinking_part_is_reasoning_and_text_beside_results_follows_them(written):
    parts = [{"type": "thinking", "thinking": "Look it up."}, {"type": "text", "text": "Wait."}]
    row = around(
        say("assistant", [*parts, {"type": "tool_use", "name": "ferry", "input": ARGUMENTS}]),
        say("user", [{"type": "text", "text": "Well?"}, {"type": "tool_result", "content": "09:40"}]),
    )
    turn = calling(call_to("Åbo's"), text="Wait.") | {"reasoning_content": "Look it up."}
    thinks = {"enable_thinking": True}
    assert written("qwen3", row, options=thinks) == written(
        "qwen3", around(turn, RESULT, say("user", "Well?")), options=thinks
    )


def test_rl_asks_with_the_functions_column_unless_it_holds_code():
    rows = [{"prompt": "a", "functions": [FLAT]}, {"prompt": "b", "functions": "def f(name): return {}"}]
    assert [prompt.tools for prompt in read_prompts(rows)] == [TOOLS, None]


@pytest.mark.parametrize("name", [name for name in real.NAMES if real.SUPPORTED.match(name)][::3])
def test_a_developer_is_the_system_unless_the_template_knows_the_role(written, name):
    as_developer, as_system = (
        {"messages": [say(role, "Be brief."), ASKED, ANSWER]} for role in ("developer", "system")
    )
    assert "Be brief." in (text := written(name, as_developer))
    assert text == written(name, as_system) or "developer" in real.source(name)


def test_a_developer_joins_the_system_message_or_keeps_a_role_that_is_known(written):
    row = {"messages": [say("system", "Sail."), say("developer", "Be brief."), ASKED, ANSWER]}
    assert written("qwen3_6", row).startswith("<|im_start|>system\nSail.\n\nBe brief.<|im_end|>")
    source = real.source("smollm2") + "{# 'developer' #}"
    assert "<|im_start|>developer\nBe brief." in written("smollm2", row, source=source)
