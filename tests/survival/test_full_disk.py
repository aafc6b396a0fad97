import json
import shutil
import subprocess
from contextlib import suppress

import pytest
from adapter_files import weights

import nibble as api
from nibble.train.run.state import latest_state
from nibble.train.sft import loop

SETTINGS = {"save_seconds": 0, "batch_size": 2, "lr": 0.01, "lora": {"rank": 8}}


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def outcome(folder):
    log = [
        {k: v for k, v in json.loads(line).items() if not k.endswith(("seconds", "_per_second", "peak_gb"))}
        for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]
    return log, weights(folder / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("room_in_states", [0, 0.02, 0.5, 0.95])
def test_a_disk_that_really_fills_loses_no_earlier_state(
    packed_glm, small_disk, tmp_path, room_in_states, monkeypatch
):
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a?", "completion": "yes no"}\n' * 4)
    out, alone, ballast = small_disk / "out", tmp_path / "alone", small_disk / "ballast"

    def states():
        return {file: file.read_bytes() for file in out.glob("state/*/*")}

    def fill_up(*arguments):
        """After the disk was planned, as when another program fills it."""
        if not ballast.exists():
            ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        return take_step(*arguments)

    api.sft(packed_glm, data, out, steps=2, **SETTINGS)
    room, take_step = int(room_in_states * sum(map(len, states().values())) / 2), loop.sft_step
    with monkeypatch.context() as patch, suppress(OSError, api.Refusal):  # An adapter may find no room.
        patch.setattr(loop, "sft_step", fill_up)
        api.sft(packed_glm, data, out, steps=4, **SETTINGS)
    assert latest_state(out / "state")[1]["step"] >= (4 if room_in_states > 0.1 else 2)

    ballast.unlink()
    for folder in (out, alone):
        api.sft(packed_glm, data, folder, steps=4, **SETTINGS)
    assert outcome(out) == outcome(alone)
