import json
from functools import cache

import pytest
import real_templates as real

from nibble.data import read_chats
from nibble.data.template import Template
from nibble.data.tokenizing import tokenize


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a real template on a tokenizer of bytes."""
    return cache(lambda name: real.write_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def written(model_of, tmp_path):
    """Rows as the text that a run trains on, from a file, with each trained stretch in brackets."""

    def write(name, *rows, columns=None, options=None, **arguments):
        (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        template = Template(model_of(name), options or {"enable_thinking": False}, **arguments)
        texts = []
        for examples in tokenize(template, read_chats(file, columns)):
            for example in examples:
                tokens, mask = list(example.prompt), [*(example.mask or [True] * len(example.completion))]
                for place, token in enumerate(example.completion):
                    opens = mask[place] and not (place and mask[place - 1])
                    closes = mask[place] and not any(mask[place + 1 : place + 2])
                    tokens += [*template.encode("⟦" * opens), token, *template.encode("⟧" * closes)]
                texts.append(template.tokenizer.decode(tokens))
        return "\n".join(texts)

    return write
