"""The chat templates of the installed TRL, each on a tokenizer of bytes, and how nibble fares with them.

Run as a script, this writes docs/reference/template-table.md.
"""

import json
import re
import tempfile
from collections import Counter
from importlib import metadata, util
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from nibble.data import Chat
from nibble.data.template import Template
from nibble.errors import Refusal

FOLDER = Path(util.find_spec("trl").origin).with_name("chat_templates")
PAGE = Path(__file__).parents[1] / "docs/reference/template-table.md"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
# mistral_v3 is an early revision that raises at a system message, so its family has the other two.
# Of Gemma 4, these two are current. Earlier revisions cannot write the reasoning of an answer.
SUPPORTED = re.compile(
    r"gptoss|nemotron_3|gemma3|gemma4_v(5|10)$|"
    r"llama3|smollm2|qwen2(_5)?(_base|_v2)?$|qwen3(?!_vl)|mistral(_v2)?$|deepseekv3|deepseek_r1|glm4|glm5"
)

_TAG = re.compile('<[|\uff5c][^<>\\s\'"]+>|<\\w+\\|>|<\\w+_of_\\w+>|<\\|"\\|>')
_STOPS = {
    "": "<|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|END_OF_TURN_TOKEN|> "
    "<|eot|> "
    "<\uff5cend▁of▁sentence\uff5c> <end_of_utterance> <|content_model_end_sampling|> <|return|> <|call|>",
    "glm": "<|user|> <|observation|>",
    "laguna": "</assistant>",
    "phi": "<|end|>",
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def stops_of(name):
    listed = [stop for family, stops in _STOPS.items() if name.startswith(family) for stop in stops.split()]
    return [stop for stop in listed if stop in source(name)]


def write_model(folder, name, stops=None, tags=()):
    """As a release has them: the template's tags are special tokens, and those that end a turn are listed."""
    stops = stops_of(name) if stops is None else stops
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", "</s>", *stops, *tags, *_TAG.findall(source(name))}))
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source(name)
    ).save_pretrained(folder)
    listed = {"eos_token_id": [backend.token_to_id(stop) for stop in stops]}
    (folder / "generation_config.json").write_text(json.dumps(listed))
    return folder


def texts(template, chat):
    """The prompt and the trained text of each turn."""
    decode = template.tokenizer.decode
    return [(decode(example.prompt), decode(example.completion)) for example in template.examples(chat)]


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}


def tool(name, parameter):
    properties = {parameter: {"type": "string", "description": "Which."}}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Asks.", "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "id": "a1b2c3d4e", "function": {"name": name, "arguments": arguments}}


def with_text(given):
    arguments = json.dumps(given["function"]["arguments"], ensure_ascii=False)
    return given | {"function": given["function"] | {"arguments": arguments}}


def _reasoned(reason):
    first, second = reason("Walk north.", "Oslo."), reason("Walk east.", "Kyiv.")
    return [say("user", "Norway?"), first, say("user", "Ukraine?"), second]


_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PLAIN = [say("system", "Be brief."), *_reasoned(lambda _, answer: say("assistant", answer))]
_CALLED = [
    say("user", "Ferry?"),
    say("assistant", "", tool_calls=[call("ferry", pier="Åbo")]),
    say("tool", "09:40", name="ferry", tool_call_id="a1b2c3d4e"),
    say("assistant", "Before ten."),
]
# Each has its messages, its tools and whether thinking is on.
CHATS = {
    "plain": (_PLAIN, None, False),
    "plain, thinking on": (_PLAIN, None, True),
    "reasoning in a field": (
        _reasoned(lambda r, a: say("assistant", a, **dict.fromkeys(_FIELDS, r))),
        None,
        True,
    ),
    "reasoning inline": (
        _reasoned(lambda r, a: say("assistant", f"<think>\n{r}\n</think>\n\n{a}")),
        None,
        True,
    ),
    "tools": (_CALLED, [tool("ferry", "pier")], False),
}
VERDICTS = {
    "twin": "The trained text is what the template's `_training` twin marks, through the stop token.",
    "template": "It is what the template itself writes. There is no twin, or the twin departs from it.",
    "refused": "nibble stops, with the cause given below.",
    "DIFFERENT": "None of these.",
}


def judge(name, folder):
    """For each chat, a verdict and any cause."""
    templates = {thinks: Template(folder, {"enable_thinking": thinks}) for thinks in (False, True)}
    verdicts = {}
    for title, (messages, tools, thinks) in CHATS.items():
        try:
            found = texts(templates[thinks], Chat(messages, "", tools))
        except Refusal as refusal:
            verdicts[title] = "refused", str(refusal).removeprefix(": ").partition(";")[0]
            continue
        ends = [number + 1 for number, message in enumerate(messages) if message["role"] == "assistant"]
        each = {
            _judge_turn(name, messages, end, tools, thinks, *turn)
            for end, turn in zip(ends, found, strict=True)
        }
        verdicts[title] = next(v for v in ("DIFFERENT", "template", "twin") if v in each), None
    return verdicts


def _judge_turn(name, messages, end, tools, thinks, prompt, trained):
    stops = ["</s>", *stops_of(name)]
    turn = messages[end - 1]
    words = re.findall(r"Walk \w+|Oslo|Kyiv|ferry|Åbo|Before ten", json.dumps(turn, ensure_ascii=False))
    stop = next((stop for stop in stops if trained.endswith(stop)), None)
    if stop is None or not all(word in trained for word in words) or trained.count("</think>") > 1:
        return "DIFFERENT"
    forms = list(_forms(messages[:end]))
    served = [text for form in forms for text, _ in _render(name, form[:-1], tools, thinks, opens=True)]
    # A prompt may stop short of the think block that a server opens.
    if not any(re.fullmatch(re.escape(prompt) + r"(<think>)?\s*", text) for text in served):
        return "DIFFERENT"
    for form in forms if (FOLDER / f"{name}_training.jinja").exists() else ():
        for text, spans in _render(f"{name}_training", form, tools, thinks):
            earlier = _render(f"{name}_training", form[:-1], tools, thinks)
            marked = "".join(text[a:b] for a, b in spans[len(earlier[0][1]) if earlier else 0 :])
            marked = "".join(marked.partition(stop)[:2])
            # A twin's marks may begin inside the prompt's think block, or after the line break that follows.
            begun = marked.removesuffix(trained.lstrip("\n"))
            follows = prompt[-12:] + trained in text and prompt.endswith(begun.strip("\n"))
            if marked == trained or (follows and begun != marked and begun.strip() in ("", "<think>")):
                return "twin"
    # DeepSeek-V3.1's cannot write a turn that thinks, which goes on from the prompt that opens the block.
    reason = next((word + "." for word in words if word.startswith("Walk")), "")
    if name in ("deepseekv3_v5", "deepseekv3_v6") and thinks:
        is_right = (
            prompt in served
            and trained == f"{reason}</think>{words[0 if 'reasoning' in turn else -1]}.{stop}"
        )
        return "template" if is_right else "DIFFERENT"
    # Some templates write the history anew once the turn is added, so only its end is compared.
    opening = re.sub(r"(<think>\n?|<\|channel>thought\n<channel\|>)\Z", "", prompt)
    for form in forms:
        for chat in (form, [*form, *messages[end : end + 1]]):
            for text, _ in _render(name, chat, tools, thinks):
                if prompt[-30:] + trained in text or opening[-30:] + trained in text:
                    return "template"
    return "DIFFERENT"


def _forms(messages):
    """The same chat in each of the forms that one template or another takes."""
    yield messages
    moved, inline, as_text = [], [], []
    for message in messages:
        parts = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"])
        moved.append(say("assistant", parts[2], **dict.fromkeys(_FIELDS, parts[1])) if parts else message)
        reason = message.get("reasoning")
        inline.append(
            say("assistant", f"<think>\n{reason}\n</think>\n\n{message['content']}") if reason else message
        )
        calls = list(map(with_text, message.get("tool_calls", [])))
        as_text.append(message | {"tool_calls": calls} if calls else message)
    yield from (form for form in (moved, inline, as_text) if form != messages)


def _render(name, messages, tools, thinks, opens=False):
    """Nothing if the template raises."""
    try:
        [text], spans = render_jinja_template(
            [messages],
            tools=tools,
            chat_template=source(name),
            add_generation_prompt=opens,
            return_assistant_tokens_mask=name.endswith("_training"),
            bos_token="<s>",
            eos_token="</s>",
            enable_thinking=thinks,
            **({"thinking": thinks} if name.startswith("deepseekv3_") else {}),
        )
    except Exception:
        return []
    return [(text, spans[0] if spans else [])]


def judge_all(scratch):
    verdicts = {}
    for name in NAMES:
        try:
            verdicts[name] = judge(name, write_model(scratch / name, name))
        except Refusal as refusal:
            verdicts[name] = dict.fromkeys(CHATS, ("refused", str(refusal)))
    return verdicts


def page(verdicts):
    causes = list(dict.fromkeys(cause for row in verdicts.values() for _, cause in row.values() if cause))
    counts = Counter(verdict for row in verdicts.values() for verdict, _ in row.values())
    alike = {}
    for name, row in verdicts.items():
        cells = (f"refused ({causes.index(cause) + 1})" if cause else said for said, cause in row.values())
        alike.setdefault(tuple(cells), []).append(f"**{name}**" if SUPPORTED.match(name) else name)
    rows = [[", ".join(names), *cells] for cells, names in alike.items()]
    table = [["templates", *CHATS], ["---"] * (1 + len(CHATS)), *rows]
    lines = [
        "<!-- Edits here are lost. `python tests/real_templates.py` writes this page. -->",
        "",
        "# Real chat templates",
        "",
        f"The {len(verdicts)} templates of TRL {metadata.version('trl')}, each on five chats of two turns.",
        "Those of [supported families](families.md) are bold. [Templates](templates.md) gives the rules.",
        "",
        "| verdict | meaning | count |",
        "| --- | --- | --- |",
        *(f"| {verdict} | {meaning} | {counts[verdict]} |" for verdict, meaning in VERDICTS.items()),
        "",
        *(f"| {' | '.join(row)} |" for row in table),
        "",
        *(f"{number}. `{cause}`" for number, cause in enumerate(causes, 1)),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PAGE.write_text(page(judge_all(Path(scratch))), encoding="utf-8")
