"""A tiny model trained on two chats, whose answers are wrong wherever an export forgets something.

Its template thinks unless told not to, and ends a turn with a token at which the base's files do not stop.
"""

import re
import shlex

from in_transformers import write_tiny

import nibble
from nibble.experiment.base.tokenizer import write_tokenizer

TEMPLATE = (
    "{{ eos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|tool|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
).replace(
    "<|{{ message.role }}|>", "{{ '' if enable_thinking is false else 'Think. ' }}<|{{ message.role }}|>"
)
ANSWERS = {"Hello": "good day", "Bye": "so long"}
CHAT = [{"role": "user", "content": "Hello"}]


def train(folder, family, packed, **lora):
    """Returns the base and the adapter."""
    write_tiny(family, base := folder / "bf16")
    write_tokenizer(base, [*ANSWERS, *ANSWERS.values()])
    (base / "chat_template.jinja").write_text(TEMPLATE)
    (base / "generation_config.json").write_text('{"eos_token_id": 0, "_from_model_config": true}')
    if packed:
        base = nibble.quantize(base, folder / "nvfp4", rounding="nearest")
    rows = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}
        for prompt, answer in ANSWERS.items()
    ]
    settings = {"steps": 30, "lr": 0.01, "batch_size": 2, "held_out": 0, "model": {"device": "cpu"}}
    return base, nibble.sft(base, rows, folder / "run", lora={"rank": 8, "alpha": 16, **lora}, **settings)


def blocks(export):
    """The code in its model card."""
    return re.findall(r"(?s)```\w+\n(.*?)\n```", (export / "README.md").read_text())


def launch_command(export):
    return shlex.split(blocks(export)[0])
