"""The kernels through their compilers, as for each kind of GPU. No GPU is needed.

NIBBLE_COMPILE_ALL=1 compiles every case for every GPU, and NIBBLE_COMPILE_ALL=sm120,sm121 for those.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from loopback import ENVIRONMENTS, unavailable

import nibble

pytest.importorskip("triton")

from ops.compile_targets import GPUS

pytestmark = pytest.mark.slow

# The cases that can differ. sm86 and sm89 take the same instructions and limits, and so do sm120 and sm121.
KERNELS = {
    "sm80": ["products", "decoding glm52"],
    "sm89": ["qwen3-30b", "glm52", "no lora", "decoding qwen3-30b", "decoding qwen3.5", "small kernels"],
    "sm90": ["qwen3-30b", "glm52", "no lora", "gate and up", "odd widths", "options", "decoding glm52"],
    "sm100": ["qwen3-30b", "products", "decoding glm52"],
    "sm120": ["delta rule", "rank 128", "rank 512", "products", "decoding gpt-oss"],
    "sm121": ["decoding gemma4", "decoding glm52", "pools and channels", "deepseek-v4"],
}
KERNELS["sm89"] += ["prefill qwen3.5"]
KERNELS["sm90"] += ["prefill qwen3-30b"]
KERNELS["sm80"] += ["attention qwen3.5"]
KERNELS["sm89"] += ["attention qwen3-30b", "attention glm52", "attention gemma4"]
KERNELS["sm90"] += [f"attention {name}" for name in ("qwen3-30b", "glm52", "deepseek", "gpt-oss", "gemma4")]
KERNELS["sm100"] += ["attention qwen3-30b", "attention qwen3.5"]
KERNELS["sm120"] += ["attention qwen3.5", "attention gpt-oss"]
# Bytes a thread. Tiles that outgrow the registers spill ten thousand or more.
MOST_SPILLED, MOST_SPILLED_IN_ATTENTION, MOST_SPILLED_IN_FP32 = 256, 1024, 4096
TENSOR_COLUMNS = 512  # Of the memory in which sm100 sums its products.


def printed_by(script, jobs):
    """One process takes them all, since its imports cost as much as a case."""
    command = [sys.executable, Path(__file__).with_name(script), *jobs]
    lines = subprocess.check_output(command, timeout=300 + 120 * len(jobs)).splitlines()
    return [json.loads(line) for line in lines]


def jobs(usual, script):
    if asked := os.environ.get("NIBBLE_COMPILE_ALL"):
        [cases] = printed_by(script, [])
        usual = dict.fromkeys(GPUS if asked == "1" else asked.split(","), cases)
    return [f"{gpu}:{case}" for gpu, chosen in usual.items() for case in chosen]


KERNEL_JOBS = jobs(KERNELS, "compile_kernels.py")


@pytest.fixture(scope="module")
def kernels():
    return printed_by("compile_kernels.py", KERNEL_JOBS)


def misfits(job, kernels, most_spilled):
    gpu, case = job.split(":")
    most_spilled = MOST_SPILLED_IN_FP32 if case.endswith(("fp32", "tiny")) else most_spilled
    most_spilled = MOST_SPILLED_IN_ATTENTION if case == "delta rule" else most_spilled
    limits = {"shared": GPUS[gpu].shared_bytes, "stack": most_spilled, "tensor_columns": TENSOR_COLUMNS}
    return [kernel for kernel in kernels if any(kernel.get(need, 0) > limits[need] for need in limits)]


@pytest.mark.parametrize("job", KERNEL_JOBS)
def test_the_kernels_fit_a_multiprocessor(kernels, job):
    own = [kernel for kernel in kernels if kernel["job"] == job]
    is_tuned = job in ("sm90:qwen3-30b", "sm90:glm52", "sm90:no lora", "sm90:gate and up")
    most = (
        0 if is_tuned else MOST_SPILLED_IN_ATTENTION if re.search("prefill|attention", job) else MOST_SPILLED
    )
    assert own and misfits(job, own, most) == []
    # Attention in Gluon leaves running only products that read shared memory.
    risky = [kernel for kernel in own if kernel.get("overlaps_registers")]
    assert risky == [] or job.startswith("sm90:attention")


def test_the_hopper_kernel_compiles_under_a_later_triton_too(monkeypatch):
    if not ((later := ENVIRONMENTS / "triton/.venv") / "triton").exists():
        unavailable("the later Triton is not installed: run environments/triton/install")
    monkeypatch.setenv("PYTHONPATH", str(later), prepend=os.pathsep)
    found = printed_by("compile_kernels.py", ["sm90:hopper"])
    assert [kernel["name"] for kernel in found].count("_product") == 4
    assert misfits("sm90:hopper", found, 0) == []
    assert all(kernel["triton"] > [3, 6] and not kernel["overlaps_registers"] for kernel in found)


def test_no_kernel_is_left_out(kernels):
    """A kernel is a function under `triton.jit` that is launched on a grid."""
    source = Path(nibble.__file__).parent
    launched = {
        name
        for file in source.rglob("*.py")
        for name in re.findall(r"@triton\.jit.*\ndef (\w+)", file.read_text())
        if re.search(rf"\b{name}\[", file.read_text())
    }
    assert len(launched) > 20 and launched - {kernel["name"] for kernel in kernels} == set()
