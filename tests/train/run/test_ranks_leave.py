import subprocess
import sys

import pytest

# Handlers run in reverse, so the script's is the last.
SCRIPT = """
import atexit, sys, nibble, torch.distributed as dist
atexit.register(lambda: print(f"[at exit: {dist.is_initialized()}]"))
for steps in (1, 2):
    nibble.sft(*sys.argv[1:], steps=steps, batch_size=2, model={"device": "cpu"})
print(f"[after the runs: {dist.is_initialized()}]")
"""


@pytest.mark.slow
def test_ranks_keep_their_group_between_runs_and_close_it_at_exit(glm, chats, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", script, glm, chats, tmp_path / "out"]
    printed = subprocess.check_output(command, text=True, timeout=600)
    assert printed.count("[after the runs: True]") == printed.count("[at exit: False]") == 2
