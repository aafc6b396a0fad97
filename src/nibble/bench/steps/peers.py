"""Other libraries' figures, added to the entries of nibble's own."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from nibble.bench.steps import with_batching, with_transformers, with_unsloth
from nibble.bench.steps.workload import Shape, free
from nibble.system.progress import notice

Entry = dict[str, Any]
BATCHING = "transformers-batching"
LONGEST_REASON = 300


def add_peers(shape: Shape, sampling: Sequence[Entry], training: Sequence[Entry]) -> Iterator[Entry]:
    """Yields each entry as it grows, so that it can be written down before the next peer runs."""
    model = cache(partial(with_transformers.build, shape))

    def batched(entry: Entry) -> float:
        ms, entry["batching_attention"] = with_batching.sample(model(), shape, entry["rows"])
        return ms

    for entry in sampling:
        yield _add(entry, "transformers", lambda e: with_transformers.sample(model(), shape, e["rows"]))
    for entry in sampling:
        yield _add(entry, BATCHING, batched)
    for entry in training if with_transformers.can_train(shape) else ():  # It puts a LoRA into the model.
        yield _add(entry, "transformers+peft", lambda _: with_transformers.train(model(), shape))
    model.cache_clear()
    for entry in training if find_spec("unsloth") else ():
        yield _add(entry, "unsloth", lambda _: with_unsloth.train(shape))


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
