"""Real servers for slow tests: where they are installed, and a network for them that has only loopback."""

import fcntl
import os
import socket
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest

ENVIRONMENTS = Path(__file__).parents[1] / "environments"
SGLANG_PYTHON = ENVIRONMENTS / "sglang/cpu/.venv/bin/python"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@contextmanager
def loopback_alone():
    """A server's search for free ports binds every interface. This thread, and all it starts, have one."""
    if not SGLANG_PYTHON.exists():
        unavailable("SGLang is not installed: run tests/sampling/sglang/cpu/install")
    with Path("/proc/thread-self/ns/net").open() as outside:
        try:
            os.unshare(os.CLONE_NEWNET)
        except PermissionError:
            unavailable("a network namespace needs root, or `unshare --map-root-user --net` before pytest")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            os.setns(outside, os.CLONE_NEWNET)
