"""The layouts of public data sets, with rows made up for the test, and the columns that are not read."""

import json
import math

import pytest
from real_templates import say

from nibble.data import read_chats, read_prompts
from nibble.data.template import Template
from nibble.errors import Refusal

Q, A = "Which pier?", "The north one."
ASKED, ANSWER, RULE = say("user", Q), say("assistant", A), say("system", "Be brief.")
CHAT, CONTEXT = [ASKED, ANSWER], ANSWER | {"train": False}
WITH_PASSAGE = [say("user", f"{Q}\n\nBoats leave north."), ANSWER]
CHOSEN = [say("user", f"{Q}\n\nA. south\nB. north"), say("assistant", "B")]
LAYOUTS = {
    "GSM8K": ({"question": Q, "answer": A}, CHAT),
    "Dolly": (
        {"instruction": Q, "context": "Boats leave north.", "response": A, "category": "qa"},
        WITH_PASSAGE,
    ),
    "OpenOrca": ({"id": "1", "system_prompt": "Be brief.", "question": Q, "response": A}, [RULE, *CHAT]),
    "MetaMathQA": ({"query": Q, "response": A, "original_question": "Where?"}, CHAT),
    "NuminaMath": ({"problem": Q, "solution": A, "answer": "north"}, CHAT),
    "Aya": ({"inputs": Q, "targets": A}, CHAT),
    "SQuAD": (
        {"context": "Boats leave north.", "question": Q, "answers": {"text": [A, "north"]}},
        WITH_PASSAGE,
    ),
    "MMLU": ({"question": Q, "choices": ["south", "north"], "answer": 1}, CHOSEN),
    "ARC": (
        {"question": Q, "choices": {"text": ["south", "north"], "label": ["A", "B"]}, "answerKey": "B"},
        CHOSEN,
    ),
    "LMSYS-Chat": ({"conversation": CHAT, "model": "a"}, CHAT),
    "Capybara": ({"conversation": [{"input": Q, "output": A}] * 2}, CHAT * 2),
    "XTuner": ({"conversation": [{"system": "Be brief.", "input": Q, "output": A}]}, [RULE, *CHAT]),
    "HH-RLHF": (
        {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}" * 2, "rejected": "No."},
        [ASKED, CONTEXT, *CHAT],
    ),
    "UltraFeedback": ({"prompt": Q, "chosen": CHAT, "rejected": [ASKED, say("assistant", "No.")]}, CHAT),
    "Orca DPO": ({"system": "Be brief.", "question": Q, "chosen": A, "rejected": "No."}, [RULE, *CHAT]),
    "ms-swift": ({"query": Q, "response": A, "history": [[Q, A]]}, CHAT * 2),
    "Vertex": (
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [{"role": "user", "parts": [{"text": Q}]}, {"role": "model", "parts": [{"text": A}]}],
        },
        [RULE, *CHAT],
    ),
    "ShareGPT that opens with a greeting": (
        {
            "conversations": [
                {"from": who, "value": text} for who, text in (("gpt", A), ("human", Q), ("bing", A))
            ]
        },
        [CONTEXT, *CHAT],
    ),
    "pandas' NaN": ({"instruction": Q, "input": math.nan, "output": A, "system": math.nan}, CHAT),
    "a prompt stored as JSON text": ({"prompt": json.dumps([RULE, ASKED]), "completion": A}, [RULE, *CHAT]),
    "OpenAI's refusal": ({"messages": [ASKED, say("assistant", None, refusal=A)]}, CHAT),
}


def saved(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_gives_its_chat(tmp_path, name):
    row, expected = LAYOUTS[name]
    assert [chat.messages for chat in read_chats(saved(tmp_path / "a.jsonl", row))] == [expected]


@pytest.mark.parametrize("name", ["GSM8K", "Dolly", "OpenOrca", "NuminaMath", "MMLU", "LMSYS-Chat"])
def test_rl_asks_the_same_question_and_keeps_the_columns(name):
    row, expected = LAYOUTS[name]
    [prompt] = read_prompts([row])
    assert prompt.messages == expected[:-1]
    assert (
        prompt.columns.items() >= {key: value for key, value in row.items() if isinstance(value, str)}.items()
    )


def test_a_table_has_those_layouts_too(tmp_path):
    (file := tmp_path / "a.csv").write_text(f"Question,Choices,Answer\n{Q},\"['south', 'north']\",1\n")
    assert read_chats(file)[0].messages == CHOSEN
    assert (read_prompts(file)[0].messages, read_prompts(file)[0].columns["Answer"]) == (CHOSEN[:1], 1)


@pytest.mark.parametrize(
    "columns", [{"prompt": "Frage", "completion": "text"}, {"Frage": "prompt", "text": "completion"}]
)
def test_columns_maps_other_names_and_goes_before_any_layout(tmp_path, columns):
    (table := tmp_path / "a.csv").write_text(f"Title\nFrage,text\n{Q},{A}\n")
    for data in (table, [{"Frage": Q, "text": A, "messages": [say("user", "a"), say("assistant", "b")]}]):
        assert [chat.messages for chat in read_chats(data, columns)] == [CHAT]


def test_columns_reaches_into_a_value_and_can_name_the_reasoning():
    row = {"Question": Q, "Steps": "North is lit.", "replies": [{"body": A}]}
    [chat] = read_chats([row], {"completion": "replies.0.body", "reasoning": "Steps"})
    assert chat.messages == [ASKED, ANSWER | {"reasoning_content": "North is lit."}]
    [prompt] = read_prompts(
        [{"task": Q, "gold": {"truth": (1, 2)}}], {"prompt": "task", "answer": "gold.truth"}
    )
    assert prompt.columns == {"task": Q, "gold": {"truth": (1, 2)}, "prompt": Q, "answer": (1, 2)}


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"prompt": "frage"}, "columns.prompt is 'frage', and there is no such column; this row has"),
        ({"system": "rules"}, "columns.system is 'rules', and there is no such column"),
        ({"promt": "question"}, "columns.promt is no part of a chat"),
    ],
)
def test_a_wrong_name_in_columns_is_refused(columns, cause):
    with pytest.raises(Refusal, match=cause):
        read_chats([{"question": Q, "answer": A}], columns)


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ({"reasoning": "Hm."}, "not trained on: 'reasoning'"),
        ({"images": ["a.png"], "documents": []}, "not trained on: 'documents', 'images'"),
        ({"weight": 0.5}, "not trained on: 'weight'"),
        ({"system": "Other."}, "system is not read where the conversation has a system message"),
        (
            {"messages": [*CHAT, ASKED]},
            "last turn is the user's, and so is not trained on: data, row 1, and 1 more",
        ),
    ],
)
def test_what_is_not_used_is_named_once(capsys, extra, said):
    read_chats([{"messages": [RULE, *CHAT]} | extra] * 2)
    assert capsys.readouterr().err.count(said) == 1


def test_preference_rows_point_to_dpo(capsys):
    read_chats([{"prompt": Q, "chosen": A, "rejected": "No."}])
    assert "`nibble dpo`" in capsys.readouterr().err


def test_notes_on_a_row_get_no_message(capsys):
    read_chats([{"messages": CHAT, "id": 7, "source": "web", "tools": None, "train": True}])
    assert capsys.readouterr().err == ""


def test_a_key_of_a_message_that_the_template_ignores_is_named(written, capsys):
    written("qwen3", {"messages": [ASKED, ANSWER | {"thought": "Hm."}]})
    assert (
        "line 1 has a message with 'thought', which the chat template never reads" in capsys.readouterr().err
    )


def test_a_stop_token_that_ends_an_answer_is_named_or_trained_once(written, capsys):
    row = {"prompt": Q, "completion": A + "<|im_end|>"}
    assert written("qwen2_5", row, allow_control_tokens=True).endswith(f"⟦{A}<|im_end|>⟧")
    written("qwen2_5", row)
    assert "line 1 spells <|im_end|>, which is read as text" in capsys.readouterr().err


def test_one_odd_cell_of_a_table_is_named_with_its_column(tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("prompt,answer,word\na,1,x\nb,2,y\nc,n/a,3\n")
    assert [prompt.columns["answer"] for prompt in read_prompts(file)] == ["1", "2", "n/a"]
    [said] = capsys.readouterr().err.splitlines()
    assert "'answer'" in said and "a.csv, line 4 has 'n/a'" in said


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Fog.", "<s>⟦Fog.</s>⟧"),
        ("<s>Fog.</s>\n", "<s>⟦Fog.</s>⟧"),
        ("<|im_start|>user\nFog?<|im_end|>\n", "<|im_start|>⟦user\nFog?<|im_end|>⟧"),
    ],
)
def test_all_of_a_text_is_trained_with_one_start_and_one_stop(written, text, expected):
    assert written("qwen3", {"text": text}, {"text": " "}) == expected


def test_a_control_token_in_a_text_is_one_only_if_a_template_wrote_the_text(model_of):
    template = Template(model_of("qwen3"), {})
    chats = read_chats([{"text": "See <|im_end|> here."}, {"text": "<|im_start|>a<|im_end|>b"}])
    [end] = template.encode("<|im_end|>")
    assert [example.completion.count(end) for chat in chats for example in template.examples(chat)] == [0, 1]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({}, "a⟦bcde⟧"),
        ({"labels": [-100, 65, -100, 67, -100]}, "a⟦b⟧c⟦d⟧"),
        ({"completion_mask": [0, 0, 0, 1, 1]}, "abc⟦de⟧"),
        ({"assistant_masks": [0, 0, 1, 1, 0], "loss_mask": [1.0, 1.0, 1.0, 0.0, 1.0]}, "ab⟦c⟧"),
        ({"attention_mask": [0, 1, 1, 1, 0], "labels": [64, 65, 66, 67, 68]}, "b⟦cd⟧"),
    ],
)
def test_rows_of_tokens_are_trained_where_their_masks_say_and_never_on_padding(written, masks, expected):
    assert written("qwen3", {"input_ids": [64, 65, 66, 67, 68], **masks}) == expected  # The bytes a to e.


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3]}, "labels has 2 values"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "several packed sequences"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0.5]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "one list"),
        ({"input_ids": [1, 90000]}, "has 90,000, and the model's tokenizer has"),
        ({"question": Q, "choices": ["a", "b"], "answer": 2}, "numbered from 0 to 1"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(written, row, cause):
    with pytest.raises(Refusal, match=f"line 1: .*{cause}"):
        written("qwen3", row)
