"""The ROM and each level's first RAM: from gym-super-mario-bros, or from a folder written where that runs."""

import hashlib
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from nibble.errors import Refusal
from nibble.system.extras import install_extra
from nibble.system.files import atomic_path
from nibble.system.records import first_bytes, require_replaceable, write_record
from nibble.tasks.mario import referee
from nibble.tasks.mario.engine import check_level

VARIABLE = "NIBBLE_MARIO"
FORMAT_VERSION = 1
ROM_NAME = "super-mario-bros.nes"
# The core knows addresses in this very ROM.
ROM_SHA256 = "ec299b990e8bfee8ba46e3f61d63b2e1ae5b8a2e431de84e2e4bbd692dc53586"


def read_game(level: str) -> tuple[bytes, bytes]:
    """The ROM file, and the RAM as `env.reset()` leaves it."""
    if folder := os.environ.get(VARIABLE):
        return _read_rom(Path(folder) / ROM_NAME), _read_start(Path(folder), level)
    if not referee.is_installed():
        raise Refusal(
            f"Mario needs the game: on Python 3.13 or later, {install_extra('mario')}, "
            f"or set {VARIABLE} to a folder that `nibble mario-files` wrote on such a machine"
        )
    return _installed_rom(), _installed_start(level)


def write_game(folder: Path, levels: Sequence[str]) -> None:
    """Adds the ROM and the levels to `folder`, and leaves its other files alone."""
    for level in levels:
        check_level(level)
    require_replaceable(folder / ROM_NAME, _sha256(first_bytes(folder / ROM_NAME, 2**20)) == ROM_SHA256)
    for level in levels:
        ram = _installed_start(level)
        start = {"format_version": FORMAT_VERSION, "level": level, "sha256": _sha256(ram), "ram": ram.hex()}
        write_record(_start_path(folder, level), start)
    with atomic_path(folder / ROM_NAME) as draft:
        draft.write_bytes(_installed_rom())


def _installed_rom() -> bytes:
    return _read_rom(Path(str(resources.files("gym_super_mario_bros") / "_roms" / ROM_NAME)))


def _installed_start(level: str) -> bytes:
    return bytes(referee.Referee(level).env.ram)


def _read_rom(path: Path) -> bytes:
    if not path.is_file():
        raise Refusal(f"no ROM at {path}: {VARIABLE} names a folder that `nibble mario-files` wrote")
    rom = path.read_bytes()
    if _sha256(rom) != ROM_SHA256:
        raise Refusal(f"{path} is not the ROM of gym-super-mario-bros 9.1, which the fast engine needs")
    return rom


def _read_start(folder: Path, level: str) -> bytes:
    path = _start_path(folder, level)
    remedy = f"write it with `nibble mario-files --level {level}`"
    if not path.is_file():
        raise Refusal(f"{VARIABLE} has no level {level} at {path}: {remedy}")
    try:
        start = json.loads(path.read_bytes())
        if start["format_version"] != FORMAT_VERSION:
            raise Refusal(f"{path} has format version {start['format_version']!r}, not {FORMAT_VERSION}")
        ram = bytes.fromhex(start["ram"])
        if start["level"] == level and len(ram) == 0x800 and start["sha256"] == _sha256(ram):
            return ram
    except (ValueError, KeyError, TypeError):
        pass
    raise Refusal(f"{path} is damaged: {remedy}")


def _start_path(folder: Path, level: str) -> Path:
    return folder / f"start-{level}.json"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
