import os
import pty
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from nibble.errors import Refusal
from nibble.system import progress as module
from nibble.system.progress import activity, notice, progress, timed
from nibble.system.terminal import print_error


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(module._Display, "_keep_showing", lambda *_: None)
    return clock


def test_the_time_left_goes_by_the_steps_after_the_first(clock, capsys):
    with progress("sft", 100, done=50) as advance:
        clock.now = 900
        advance(note="step 51")
        clock.now = 910
        advance(note="step 52")
        clock.now = 4000
        advance(48)
    first, second, last = capsys.readouterr().err.splitlines()
    assert first.endswith("51% step 51  0:15:00 so far")
    assert second.endswith("52% step 52  0:08:00 left")
    assert last.endswith("100% took 1:06:40")


@pytest.mark.parametrize(("seconds", "lines"), [(1, 0), (6, 2)])
def test_quick_work_may_leave_no_line(clock, capsys, seconds, lines):
    with progress("tokenizing", 2, quiet_if_quick=True) as advance, activity("reading"):
        clock.now = seconds
        advance()
        advance()
    assert len(capsys.readouterr().err.splitlines()) == lines


def test_a_job_says_once_what_all_of_it_took(clock, capsys):
    with timed("rl"), timed("inner"):
        clock.now = 60
        with progress("rl", 1) as advance:
            clock.now = 70
            advance()
        clock.now = 100
    bar, last = capsys.readouterr().err.splitlines()
    assert bar.endswith("100% in 0:00:10")
    assert last == "rl took 0:01:40"


def test_work_that_blocks_is_named_inside_its_bar(monkeypatch, capsys):
    monkeypatch.setattr(module, "SECONDS_BETWEEN_LINES", 0.05)
    monkeypatch.setattr(module, "SECONDS_BETWEEN_FRAMES", 0.01)

    def wait_for(text):
        deadline, said = time.monotonic() + 20, ""
        while text not in said and time.monotonic() < deadline:
            time.sleep(0.02)
            said += capsys.readouterr().err
        return said.splitlines()[-1]

    with timed("rl"):
        assert wait_for("working").startswith("rl: working, 0:00:")
        with progress("rl", 4, done=1), activity("evaluating"):
            line = wait_for("evaluating")
    assert line.startswith("rl [#####               ]  25% ") and "; evaluating, 0:00:" in line


def test_escape_codes_are_shown_and_not_obeyed(capsys):
    notice("a \x1b[2J b")
    with progress("\x1b]0;title\x07", 1) as advance:
        advance(note="\x9b31m")
    print_error(Refusal("row \x1b[1m"))
    print_error(KeyError(ValueError("\x1b[1m")))
    print_error(ValueError("\x1b[1m"))
    said = capsys.readouterr().err
    assert "a \\x1b[2J b\n" in said and "nibble: row \\x1b[1m\n" in said and "ValueError: \\x1b[1m\n" in said
    assert said.replace("\n", "").isprintable()


WORK = """
import sys, time
from nibble.system import progress as p
from nibble.system.terminal import unbreakable_output
p.SECONDS_UNSHOWN = 0
p.SECONDS_BETWEEN_LINES = p.SECONDS_BETWEEN_FRAMES = 0.01
with unbreakable_output(), p.timed("job"), p.progress("steps", 3) as advance, p.activity("waiting"):
    sys.stdin.read()
    for step in range(3):
        print("a reward's own line", flush=True)
        p.notice("x" * 10_000)
        advance(note="long " * 30 * (step == 0) + "end")
        time.sleep(0.2)
for result in sys.argv[1:]:
    print(result)
sys.exit(7)
"""


def start(output, *results):
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "PYTHONUNBUFFERED": ""}
    child = subprocess.Popen(
        [sys.executable, "-c", WORK, *results], stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
    )
    os.close(output)
    return child


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
def test_work_goes_on_and_keeps_its_status_when_its_reader_has_gone(connect):
    ours, theirs = connect()
    child, seen = start(theirs, "the result"), b""
    while b"waiting, 0:00" not in seen:
        seen += os.read(ours, 1000) or pytest.fail(seen.decode())
    os.close(ours)
    child.communicate(timeout=60)
    assert child.returncode == 7


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_work_goes_on_and_keeps_its_status_when_its_log_is_full():
    child = start(os.open("/dev/full", os.O_WRONLY))
    child.communicate(timeout=60)
    assert child.returncode == 7


def test_a_terminal_keeps_the_finished_bar_and_gets_its_cursor_back():
    ours, theirs = pty.openpty()
    child, seen = start(theirs), b""
    child.stdin.close()
    with suppress(OSError):
        while chunk := os.read(ours, 65536):
            seen += chunk
    os.close(ours)
    assert child.wait() == 7
    assert b"steps [####################] 100% end  in 0:00:" in seen and b"job took 0:00:" in seen
    assert b"long end" in seen, "a line that is wider than the terminal is folded"
    assert seen.rindex(b"\x1b[?25h") > seen.rindex(b"\x1b[?25l")


def test_ranks_print_the_same_refusal_once_and_another_too(tmp_path, monkeypatch, capsys):
    for rank, cause in enumerate(("pp=3 is too many", "pp=3 is too many", "the disk is full")):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        print_error(Refusal(cause))
    assert capsys.readouterr().err == "nibble: pp=3 is too many\nnibble: the disk is full\n"
