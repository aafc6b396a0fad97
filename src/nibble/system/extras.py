"""The commands that add optional packages to the Python that is running."""

import re
import shlex
import sys
from importlib import metadata, util

from nibble.system import checkout


def install_command(*arguments: str) -> str:
    """An environment that uv made has no pip, and the `pip` on the PATH may be another Python's."""
    with_pip, with_uv = (
        [sys.executable, "-m", "pip", "install"],
        ["uv", "pip", "install", "--python", sys.executable],
    )
    return shlex.join([*(with_pip if util.find_spec("pip") else with_uv), *arguments])


def packages_of(*extras: str) -> list[str]:
    """A hint names these. Asked for `nibble-rl[extra]`, an installer may look for that name in an index."""
    try:
        required = metadata.requires("nibble-rl") or ()
    except metadata.PackageNotFoundError:  # It runs from a folder of source that was never installed.
        return [f"{checkout.ROOT}[{','.join(extras)}]"]
    in_extras = re.compile(rf"extra == ['\"]({'|'.join(extras)})['\"]")
    return [line.partition(";")[0].strip() for line in required if in_extras.search(line)]


def install_extra(*extras: str) -> str:
    return f"run `{install_command(*packages_of(*extras))}`"


def install_te() -> str:
    command = install_command("--no-build-isolation", *packages_of("te"))
    return checkout.hint("run environments/te/install", f"run `{command}`")
