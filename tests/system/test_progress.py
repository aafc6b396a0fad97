from types import SimpleNamespace

import pytest

from nibble.system import progress as module
from nibble.system.progress import progress


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_time_left_goes_by_the_steps_since_resuming(clock, capsys):
    with progress("sft", 100, done=50) as advance:
        clock.now = 90
        advance(note="step 51")
        clock.now = 4000
        advance(49)
    first, last = capsys.readouterr().err.splitlines()
    assert first.endswith("51% step 51  1:13:30 left")
    assert last.endswith("100% took 1:06:40")


@pytest.mark.parametrize(("seconds", "lines"), [(1, 0), (6, 2)])
def test_quick_work_may_leave_no_line(clock, capsys, seconds, lines):
    with progress("tokenizing", 2, quiet_if_quick=True) as advance:
        clock.now = seconds
        advance()
        advance()
    assert len(capsys.readouterr().err.splitlines()) == lines
