"""The flags by which other trainers' data leaves a turn out of the loss, or leaves it unfinished."""

from collections.abc import Mapping
from typing import Any

from nibble.data.row import Row
from nibble.system.text import fold

TRAINS = ("train", "training", "trainable", "weight", "loss", "loss_mask", "loss_weight", "step_loss_mask")
SKIPS = ("masked",)

_WORDS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def is_left_out(values: Mapping[str, Any]) -> bool:
    """For a row or a part of a message, where `loss` may be a measured figure, and a weight anything."""
    words = {
        fold(key): _WORDS.get(fold(str(given)))
        for key, given in values.items()
        if fold(key) in (*TRAINS, *SKIPS)
    }
    return any(word is (name in SKIPS) for name, word in words.items() if name != "loss")


def is_read(name: str, given: Any) -> bool:
    """Whether `is_left_out` gives a row's flag a meaning."""
    return name != "loss" and fold(str(given)) in ("", *_WORDS)


def read_flags(row: Row, message: Mapping[str, Any], what: str) -> dict[str, bool]:
    """`train` and `partial`, where the message says anything of them. One flag that leaves it out decides."""
    flags: dict[str, bool] = {}
    for key, given in message.items():
        name = fold(key)
        if name == "mask":
            raise row.refuse(f"{what} has {key}, which trainers read in opposite ways; use train instead")
        if name not in (*TRAINS, *SKIPS, "partial"):
            continue
        if (value := _WORDS.get(fold(str(given)))) is None:
            raise row.refuse(f"{what} must have true or false, or 1 or 0, as {key}, not {given!r:.40}")
        if name == "partial":
            flags["partial"] = value
        elif value == (name in SKIPS):
            flags["train"] = False
    return flags
