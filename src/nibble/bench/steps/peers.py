"""Other libraries' figures, added to the entries of nibble's own."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from nibble.bench.steps import with_batching, with_transformers, with_unsloth
from nibble.bench.steps.workload import Shape, free
from nibble.errors import Refusal
from nibble.system.progress import notice

Entry = dict[str, Any]
PEERS = GENERATE, BATCHING, PEFT, UNSLOTH = (
    "transformers",
    "transformers-batching",
    "transformers+peft",
    "unsloth",
)
LONGEST_REASON = 300


def usual_peers() -> list[str]:
    return [name for name in PEERS if name != UNSLOTH or find_spec(name)]


def require_peers(names: Sequence[str]) -> None:
    if missing := set(names) - set(usual_peers()):
        raise Refusal(
            f"--peer takes those that are installed, {', '.join(usual_peers())}, not {min(missing)!r}"
        )


def add_peers(
    names: Sequence[str], shape: Shape, sampling: Sequence[Entry], training: Sequence[Entry]
) -> Iterator[Entry]:
    """Yields each entry as it grows, so that it can be written down before the next peer runs."""
    model = cache(partial(with_transformers.build, shape))

    def batched(entry: Entry) -> float:
        ms, entry["batching_attention"] = with_batching.sample(model(), shape, entry["rows"])
        return ms

    for entry in sampling if GENERATE in names else ():
        yield _add(entry, GENERATE, lambda e: with_transformers.sample(model(), shape, e["rows"]))
    for entry in sampling if BATCHING in names else ():
        yield _add(entry, BATCHING, batched)
    # It puts a LoRA into the model.
    for entry in training if PEFT in names and with_transformers.can_train(shape) else ():
        yield _add(entry, PEFT, lambda _: with_transformers.train(model(), shape))
    model.cache_clear()
    for entry in training if UNSLOTH in names else ():
        yield _add(entry, UNSLOTH, lambda _: with_unsloth.train(shape))


def _add(entry: Entry, name: str, work: Callable[[Entry], Any]) -> Entry:
    """A peer that runs out of memory is recorded as None, and any other failure with its reason."""
    notice(f"{entry['shape']}: {name}")
    try:
        free()
        entry["peers"][name] = work(entry)
    except (torch.OutOfMemoryError, MemoryError):
        entry["peers"][name] = None
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        entry.setdefault("failed_peers", {})[name] = reason[:LONGEST_REASON]
    return entry
