"""`nibble`'s command line on a model that no disk need hold. The model's folder has its small files alone.

All that this process does differently is here. It does its imports, and waits for its job on standard input.
The weights are made on the device as they are read, and the run saves nothing. If the host could not hold
them, all offloaded layers lie in one layer's host memory, so that the same bytes cross.
"""

import importlib
import json
import math
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from torch import Tensor

from nibble.checkpoint import Checkpoint, locate, packs
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.checkpoint.names import is_routed
from nibble.checkpoint.spelling import Spelling
from nibble.checkpoint.tensor_file import ALL
from nibble.memory import run
from nibble.model.architecture import EMBEDDING
from nibble.model.families import read_architecture
from nibble.model.loading import loader, placement
from nibble.model.loading.offload import Key, Offload
from nibble.model.loading.random_weights import STANDARD_DEVIATION, RandomWeights
from nibble.model.parallel.ranks import choose_device
from nibble.model.settings import ModelSettings
from nibble.nvfp4 import Packed
from nibble.train.run.folder import Run

SLOW_TO_IMPORT = (
    "nibble.train.sft.loop",
    "nibble.train.rl.loop",
    "nibble.model.contexts.fused",
)
DISTINCT_EXPERTS = 16
"""Making each of GLM-5.2's 57,600 matrices would take longer than a step."""


class MadeUpCheckpoint(RandomWeights):
    spelling = Spelling()

    def __init__(self, model: str | Path) -> None:
        self.folder = locate(model)
        self.config = read_json(self.folder / CONFIG)
        super().__init__(read_architecture(self.config), 0, "experts", choose_device(ModelSettings()))
        self._experts: dict[tuple[object, ...], Tensor | Packed] = {}

    def is_packed(self, name: str) -> bool:
        return packs(name, self.shape(name), "experts")

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Tensor | Packed:
        if is_routed(name):
            number, rest = re.split(r"\.experts\.(\d+)\.", name)[1:]
            if (key := (int(number) % DISTINCT_EXPERTS, rest, rows, columns)) not in self._experts:
                self._experts[key] = super().read(name, rows, columns)
            return self._experts[key]
        values = super().read(name, rows, columns)
        # With a small embedding, deep layers send every token to the same few experts.
        return values / STANDARD_DEVIATION if name == EMBEDDING and isinstance(values, Tensor) else values


class SharingOffload(Offload):
    """Every layer of a made-up checkpoint has the same experts, so the model is the same too."""

    def _pinned(self, key: Key, whole: Tensor) -> Tensor:
        shared = self.host[self.layers[0]].get(key)
        return super()._pinned(key, whole) if shared is None else shared


@contextmanager
def making_up(shares_host: bool) -> Iterator[None]:
    changes: list[tuple[object, str, object]] = [
        (Checkpoint, "open", staticmethod(cache(MadeUpCheckpoint))),
        (Run, "_save", lambda *_, **__: None),
        (run, "require_disk", lambda *_: None),
    ]
    if shares_host:
        changes += [(loader, "Offload", SharingOffload), (placement, "host_bytes", lambda: math.inf)]
    with ExitStack() as exits:
        for change in changes:
            exits.enter_context(patch.object(*change))
        yield


if __name__ == "__main__":
    for module in SLOW_TO_IMPORT:
        importlib.import_module(module)
    if job := sys.stdin.readline():
        folder, shares, sys.argv[1:] = json.loads(job)
        with chdir(folder), making_up(shares):
            runpy.run_module("nibble", run_name="__main__", alter_sys=True)
