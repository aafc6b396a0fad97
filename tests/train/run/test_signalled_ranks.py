import json
import signal
import subprocess
import sys
import time

import pytest
from adapter_files import weights

SLOW_STEP = """
import pathlib, time
def score(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1:
        pathlib.Path("began").touch()
        time.sleep(33)
    return [ids[0] for ids in completion_ids]
"""


@pytest.mark.slow
def test_after_a_hang_up_ranks_get_longer_to_save_than_the_30_seconds_of_torchrun(glm, tmp_path):
    (tmp_path / "r.py").write_text(SLOW_STEP)
    (tmp_path / "a.csv").write_text("prompt\nyes\n")
    command = f"rl --model={glm} --task=r.py:score --data=a.csv --out=out --gpus=2 --set=max_tokens=1"
    with subprocess.Popen([sys.executable, "-m", "nibble", *command.split()], cwd=tmp_path) as run:
        while run.poll() is None and not (tmp_path / "began").exists():
            time.sleep(0.1)
        run.send_signal(signal.SIGHUP)
    assert run.returncode == 128 + signal.SIGHUP
    assert json.loads((tmp_path / "out/state/step-00000002/state.json").read_text())["step"] == 2
    assert weights(tmp_path / "out/adapter")
