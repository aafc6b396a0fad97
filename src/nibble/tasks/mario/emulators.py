"""Opens either emulator, and imports only that one."""

from nibble.errors import Refusal
from nibble.tasks.mario.engine import Emulator, EngineName, check_level, needs_extra


def open_engine(name: EngineName, level: str) -> Emulator:
    check_level(level)
    if name == "fast":
        with needs_extra("the fast engine"):
            from nibble.tasks.mario.fast import FastEngine
        return FastEngine(level)
    if name == "nes-py":
        from nibble.tasks.mario.referee import Referee

        return Referee(level)
    raise Refusal(f"unknown engine {name!r}: choose fast or nes-py")
