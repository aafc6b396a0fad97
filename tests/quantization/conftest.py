import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from nibble.checkpoint.convert import dequantize_checkpoint


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr("nibble.quantization.text.SAMPLE", 8)


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    chance, file = random.Random(0), tmp_path_factory.mktemp("text") / "prose.txt"
    file.write_text(" ".join("".join(chance.choices("abcdefghij", k=4)) for _ in range(700)))
    return file


@pytest.fixture(scope="session")
def calibrated(glm, nibble, prose, tmp_path_factory):
    """The folder, and what the command printed."""
    folder = tmp_path_factory.mktemp("calibrated") / "glm"
    return folder, nibble(
        "quantize", glm, folder, "--pack=all", "--rounding=calibrated", f"--calibration={prose}"
    )


@pytest.fixture(scope="session")
def report_of():
    return lambda folder: json.loads((folder / "quantization_report.json").read_text())


@pytest.fixture
def in_transformers(tmp_path):
    def load(folder):
        dequantize_checkpoint(folder, plain := tmp_path / f"plain-{len(list(tmp_path.iterdir()))}")
        return AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).requires_grad_(False)

    return load
