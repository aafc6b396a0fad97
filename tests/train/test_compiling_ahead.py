import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.fixture
def rehearse(tmp_path):
    def run(*arguments):
        command = [sys.executable, Path(__file__).with_name("rehearse.py"), *arguments]
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.check_output(command, env=environment, timeout=300))

    return run


def test_workers_compile_what_was_rehearsed_and_a_launch_makes_up_for_one_that_died(rehearse):
    found = rehearse()
    assert (found["errors"], found["launches"]) == (1, [0, 3])
    assert found["by_parent"] == {"*fp32": False, "*bf16": False, "*fp16": True}


def test_a_rehearsal_changes_nothing_and_meets_the_kernels_of_every_length(rehearse):
    found = rehearse("qwen3-30b")
    assert (found["errors"], found["missed"], found["is_same"]) == ([], [], True)
    assert found["used"] > 50 and found["layers"] == 2


def test_a_run_never_imports_torchs_compiler_and_remote_models_still_generate(packed_glm, tmp_path):
    script = """
import sys, torch, nibble
from unittest.mock import patch
from nibble.model.settings import ModelSettings
from nibble.train.determinism import repeatable

nibble.sft(sys.argv[1], [{"prompt": "yes", "completion": "no"}], sys.argv[2], steps=1, held_out=0)
with patch("torch.cuda.is_available", lambda: True), repeatable(ModelSettings()):
    assert torch.are_deterministic_algorithms_enabled()
assert "torch._dynamo" not in sys.modules

from transformers.models.auto import auto_factory
remote = type("Remote", (torch.nn.Module,), {"prepare_inputs_for_generation": None})
assert auto_factory.add_generation_mixin_to_remote_model(remote).generate
"""
    subprocess.run([sys.executable, "-c", script, packed_glm, tmp_path / "out"], check=True, timeout=300)
