"""The shapes that are timed, a model of each, and the clock."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.errors import Refusal
from nibble.memory.fit import choose_device, room_here, with_micro_batch_chosen
from nibble.memory.lone_rank import StandIn, absent_peers
from nibble.memory.planner import GB, plan
from nibble.memory.setup import SHAPES, Pack, Setup, read_setup
from nibble.model.architecture import EMBEDDING
from nibble.model.families import cut
from nibble.model.language_model import LanguageModel
from nibble.settings import merge, parse_override
from nibble.train.settings import SftSettings

GROUP = 8
"""Samples to a prompt."""
PROMPT_TOKENS = 256
COPY_BYTES = {"cuda": 2**31, "cpu": 2**27}


@dataclass(frozen=True)
class Recipe:
    settings: dict[str, Any]
    pack: Pack
    rows: tuple[int, ...]
    sequences: int
    length: int
    """A training step has this many sequences of this length."""


ONE_GPU = Recipe({}, "experts", (16, 64, 256), 16, 1024)
RECIPES = {
    "glm52": Recipe(
        {
            "lora": {"rank": 64, "experts": "shared-outer"},
            "model": {"recompute": True, "parallel": {"tp": 4, "ep": 4, "etp": 2}},
        },
        "all",
        (16,),
        2,
        4096,
    )
}


@dataclass(frozen=True)
class Shape:
    name: str
    config: dict[str, Any]
    recipe: Recipe
    setup: Setup

    @property
    def is_whole(self) -> bool:
        """Neither a peer nor `nibble rl` can run one rank of a model."""
        return self.setup.ranks == 1

    @property
    def lora(self) -> dict[str, Any]:
        """As a record names it."""
        return self.setup.settings.lora.model_dump(include={"rank", "experts"})

    def tokens(self, count: int, length: int, seed: int = 0) -> list[list[int]]:
        """Within this rank's part of the embedding, since no peer adds its own."""
        vocabulary = self.setup.architecture.vocabulary // self.setup.layout.tp
        return torch.randint(
            vocabulary, (count, length), generator=torch.Generator().manual_seed(seed)
        ).tolist()

    @contextmanager
    def model(self) -> Iterator[LanguageModel]:
        setup = self.setup
        with absent_peers(setup.ranks):
            model = LanguageModel(
                StandIn(setup), setup.architecture, setup.settings.model, setup.settings.lora
            )
            # With a small embedding, deep layers send every token to the same few experts.
            torch.manual_seed(0)
            model.held[EMBEDDING].parameter.data.normal_()
            yield model


def open_shape(name: str, layers: int | None, rows: Sequence[int], overrides: Sequence[str] = ()) -> Shape:
    """`name` is a shape that comes with nibble, or any model, of which only config.json is read."""
    if any(count < GROUP or count % GROUP for count in rows):
        raise Refusal(f"--rows must be multiples of {GROUP}, the samples to a prompt")
    recipe = RECIPES.get(name, ONE_GPU)
    recipe = replace(recipe, settings=reduce(merge, map(parse_override, overrides), recipe.settings))
    settings = SftSettings.parse(recipe.settings)
    setup = read_setup(name, settings, settings.micro_batch_tokens, layers)
    setup = replace(setup, device=choose_device(settings.model), sequence_tokens=recipe.length).repacked(
        recipe.pack if setup.architecture.experts else "all"
    )
    if (weights := plan(setup).weights) > (room := room_here(setup.device)):
        raise Refusal(
            f"{name} has {weights / GB:.3g} GB of weights, with room for {room / GB:.3g}; try --layers"
        )
    setup = with_micro_batch_chosen(setup, room)
    is_known = (SHAPES / name).is_dir() and not Path(name).exists()
    folder = SHAPES / name if is_known else locate(name, weights=False)
    config = cut(read_json(folder / CONFIG), setup.architecture.layers)
    return Shape(Path(name).absolute().name, config, replace(recipe, rows=tuple(rows) or recipe.rows), setup)


def seconds(work: Callable[[], object]) -> float:
    """By the host's clock, until the GPU is done."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def free() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def copy_rate(device: str) -> float:
    """Bytes a second, read and written together."""
    source = torch.randint(256, (COPY_BYTES[device],), dtype=torch.uint8, device=device)
    target, repeats = source.clone(), 10
    times = [seconds(lambda: [target.copy_(source) for _ in range(repeats)]) for _ in range(5)]
    return 2 * repeats * source.nbytes / statistics.median(times)
