"""The fused step's kernels through their compilers, as for a card. No card is needed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_BYTES = {89: 99 * 1024, 90: 227 * 1024}


def printed_by(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    return [json.loads(line) for line in subprocess.check_output(command, timeout=900).splitlines()]


@pytest.mark.parametrize("card", SHARED_BYTES)
def test_the_kernels_fit_a_multiprocessor(card):
    kernels = printed_by("compile_kernels.py", card, "qwen3-30b", "glm52", "no lora")
    assert len({kernel["name"] for kernel in kernels}) == 14
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[card] or k["overlaps_registers"]] == []
    assert card != 90 or not any(kernel["stack"] for kernel in kernels)


@pytest.mark.parametrize("case", ["qwen3-30b", "glm52", "deepseek", "qwen2"])
def test_attention_compiles_once_each_way_for_all_lengths_and_fits_an_h100(case):
    [found] = printed_by("compile_flex.py", case)
    assert (found["graphs"], len(found["kernels"])) == (2, 3)
    assert max(kernel["shared"] for kernel in found["kernels"]) <= SHARED_BYTES[90]
