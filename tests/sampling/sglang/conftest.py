import json
import shutil

import pytest
from sampling.sglang.mock_server import KEY, MockServer

from nibble.checkpoint.convert import quantize_checkpoint
from nibble.experiment.base.tokenizer import write_tokenizer

REWARD = """
def vowels(prompts, completions, **columns):
    return [sum(map(text.count, "aeiou")) / 4 + len(text) / 1000 for text in completions]

class Echo:
    def reset(self, *, seed, options):
        self.turn = 0
        return options["prompt"], {}

    def step(self, action):
        self.turn += 1
        return action, len(action), self.turn == 3, False, {"steps": self.turn}
"""


@pytest.fixture(scope="session")
def glm(glm, tmp_path_factory):
    """With a token for every id. A random model likes the head's padding, which the server leaves out."""
    folder = shutil.copytree(glm, tmp_path_factory.mktemp("filled") / "glm")
    words = ["yes no yes", "no"]
    spare = json.loads((glm / "config.json").read_text())["vocab_size"] - write_tokenizer(folder, words)
    write_tokenizer(folder, [*words, *(f"z{number}" for number in range(spare))])
    return folder


@pytest.fixture(scope="session")
def packed_glm(glm, tmp_path_factory):
    """The shared one is made once, and must not be made from the model above."""
    quantize_checkpoint(glm, folder := tmp_path_factory.mktemp("packed") / "glm", pack="all")
    return folder


@pytest.fixture
def mock(glm, monkeypatch):
    monkeypatch.setenv("NIBBLE_SGLANG_KEY", KEY)
    server = MockServer(glm)
    yield server
    server.stop()


@pytest.fixture
def rl(tmp_path):
    """The arguments of a short run into tmp_path/rl."""
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "yes no"}\n{"prompt": "no yes yes"}\n')

    def arguments(model, sampler, steps, settings, task="vowels"):
        settings = {
            **{"model.device": "cpu", "lora.rank": 8, "lora.alpha": 16, "lr": 0.01, "temperature": 0.8},
            **{"dynamic_sampling": False, "evaluation_samples": 0, "held_out": 0, "groups": 1, **settings},
        }
        return [
            *("rl", "--model", str(model), "--sampler", sampler, "--steps", str(steps)),
            *("--task", f"{tmp_path}/reward.py:{task}", "--data", f"{tmp_path}/prompts.jsonl"),
            *("--out", str(tmp_path / "rl")),
            *(f"--set={key}={json.dumps(value)}" for key, value in settings.items()),
        ]

    return arguments


@pytest.fixture
def metrics(tmp_path):
    return lambda: [json.loads(line) for line in (tmp_path / "rl/metrics.jsonl").read_text().splitlines()]
