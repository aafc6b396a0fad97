"""Whole runs on a GPU: eight ranks over NCCL, and a kill. The CPU's cases keep these tests working."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import relative_error

from nibble.checkpoint.adapter import SHARED_OUTER_WEIGHTS

WORKER, ADAPTER = Path(__file__).with_name("runs_worker.py"), "adapter/adapter_shared_outer.safetensors"
LAYOUTS = {"pipeline": {"tp": 2, "ep": 2, "pp": 2}, "published": {"tp": 4, "ep": 4, "etp": 2}}
each_way = pytest.mark.parametrize(
    "way",
    [
        pytest.param({"device": "cpu"}, marks=pytest.mark.slow, id="cpu"),
        pytest.param({"device": "cuda", "fused": False}, marks=pytest.mark.gpu, id="eager"),
        pytest.param({"device": "cuda", "fused": True}, marks=pytest.mark.gpu, id="fused"),
    ],
)


@pytest.fixture
def command(packed_glm, tmp_path):
    """The rows share prompts, so that the tree forks and several gradients meet in one token."""
    rows = [{"prompt": f"q{n % 2}?", "completion": f"{n} yes no yes {n * n}"} for n in range(16)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    reward = "def spread(completions, **_):\n    return [sum(map(ord, text)) % 17 for text in completions]\n"
    (tmp_path / "reward.py").write_text(reward)

    def of(*runs):
        runs = [run | {"base": str(packed_glm), "out": str(tmp_path / run["out"])} for run in runs]
        return [sys.executable, WORKER, json.dumps(runs)]

    return of


def eight_ranks_on_one_gpu(port):
    """NCCL refuses two ranks on a GPU of one host, so each says that it is another host."""
    shared = {"WORLD_SIZE": "8", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return [os.environ | shared | {"RANK": str(rank), "NCCL_HOSTID": f"host{rank}"} for rank in range(8)]


@each_way
@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_ranks_train_as_one_does_and_close_their_group(command, log_of, tmp_path, way, layout):
    if way["device"] == "cpu" and layout != "pipeline":
        pytest.skip("tests/model/test_parallel.py has this layout on the CPU")

    def runs(name, **model):
        settings = {"lora": {"rank": 8, "experts": "shared-outer", "dtype": "fp32"}, "lr": 1e-4}
        settings["model"] = way | {"dtype": "fp32", **model}
        return command(
            *({"kind": kind, "out": f"{kind}-{name}", "steps": 2, **settings} for kind in ("sft", "rl"))
        )

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    spread = runs("eight", parallel=LAYOUTS[layout])
    jobs = [*((spread, each) for each in eight_ranks_on_one_gpu(port)), (runs("one", fused=False), None)]
    with (tmp_path / "log").open("a") as log:
        processes = [subprocess.Popen(line, env=each, stdout=log, stderr=log) for line, each in jobs]
    try:
        deadline = time.monotonic() + 420
        # The others would wait for hours for a rank that has failed.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            assert time.monotonic() < deadline, (tmp_path / "log").read_text()[-4000:]
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
    printed = (tmp_path / "log").read_text()
    assert codes == [0] * 9 and "destroy_process_group" not in printed, printed[-4000:]
    for kind, metrics in {
        "sft": ("loss", "grad_norm"),
        "rl": ("reward_mean", "entropy", "grad_norm"),
    }.items():
        eight, one = (tmp_path / f"{kind}-{name}" for name in ("eight", "one"))
        for figure in metrics:
            expected = [line[figure] for line in log_of(one)]
            assert [line[figure] for line in log_of(eight)] == pytest.approx(expected, rel=1e-3) and all(
                expected
            )
        found, expected = (load_file(run / "adapter" / SHARED_OUTER_WEIGHTS) for run in (eight, one))
        moved = [name for name in expected if "lora_B" in name]
        whole = (torch.cat([side[name].flatten() for name in moved]) for side in (found, expected))
        assert relative_error(*whole) < 0.02  # Adam's first steps are signs, which rounding flips near zero.


@each_way
@pytest.mark.parametrize("kind", ["sft", "rl"])
def test_a_killed_run_resumes_bit_for_bit(command, log_of, tmp_path, way, kind):
    run = {"kind": kind, "steps": 5, "save_seconds": 0, "lr": 1e-3, "lora": {"rank": 8, "dtype": "fp32"}}
    run["model"] = way | {"deterministic": True}
    killed = subprocess.run(command(run | {"out": "killed", "killed_at": 3}), timeout=300, check=False)
    assert killed.returncode == -signal.SIGKILL and (tmp_path / "killed/state/step-00000002").is_dir()
    subprocess.run(command(run | {"out": "killed"}, run | {"out": "whole"}), timeout=300, check=True)
    assert log_of(tmp_path / "killed") == log_of(tmp_path / "whole")
    assert (tmp_path / "killed" / ADAPTER).read_bytes() == (tmp_path / "whole" / ADAPTER).read_bytes()
