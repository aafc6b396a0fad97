import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import nibble as api

pytestmark = pytest.mark.slow


def test_runs_killed_at_random_moments_end_as_runs_left_alone():
    command = [sys.executable, Path(__file__).with_name("kills.py"), "9"]
    tallies = json.loads(subprocess.check_output(command, timeout=900).splitlines()[-1])
    assert {name: tally["identical"] for name, tally in tallies.items()} == {"sft": 3, "rl": 3, "quantize": 3}


def test_a_dead_rank_ends_the_job_and_its_state_resumes_under_another_layout(packed_glm, tmp_path):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a?", "completion": "yes no"}\n' * 4)
    out, settings = tmp_path / "out", {"save_seconds": 0, "batch_size": 2, "lr": 1e-4}
    command = [
        sys.executable,
        "-m",
        "nibble",
        "sft",
        "--model",
        packed_glm,
        "--data",
        data,
        "--out",
        out,
        "--gpus=2",
    ]
    command += ["--steps=100000", "--set=model={device: cpu, parallel: {tp: 2, ep: 2}}"]
    job = subprocess.Popen([*command, *(f"--set={key}={value}" for key, value in settings.items())])
    try:
        deadline = time.monotonic() + 600
        while len(list(out.glob("state/step-*"))) < 2:
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        ranks = [child for child in psutil.Process(job.pid).children() if "LOCAL_RANK" in child.environ()]
        os.kill(ranks[-1].pid, signal.SIGKILL)
        assert job.wait(timeout=120) != 0
    finally:
        job.terminate()
    assert len(ranks) == 2
    assert not any(rank.is_running() for rank in ranks)

    steps = int(max(out.glob("state/step-*")).name.removeprefix("step-")) + 3
    losses = []
    for folder in (out, tmp_path / "alone"):
        api.sft(packed_glm, data, folder, steps=steps, model={"device": "cpu"}, **settings)
        losses.append(
            [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        )
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0][-1] < losses[0][-2] - 0.01
