"""What each part of a model declares. The loader, the engine and the planner go by that alone."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import nn

from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.cost import Cost, Load


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    """Of one expert, where `experts` is set."""
    split: Literal[0, 1] | None = None
    """The axis that tensor parallelism divides. None is a copy on every rank."""
    experts: int = 0
    sections: tuple[int, ...] = ()
    """Where the rows are several matrices on top of each other, their heights. Each is divided by itself."""
    is_exact: bool = False
    """Whether it is held in fp32, whatever the model's type."""
    is_centred: bool = False
    """Whether it is a norm's, whose gain is one more."""
    takes_lora: bool = True
    """False for a projection whose LoRA other programs could not load."""
    choices: int = 0
    """Unless it is 0, each row has different whole numbers below this."""


def within(prefix: str, weights: Iterable[tuple[str, Weight]]) -> Iterator[tuple[str, Weight]]:
    """A weight with an empty name is the part itself. A leading underscore takes the place of the dot."""
    return ((prefix + "." * (name[:1] not in "_") + name, weight) for name, weight in weights)


class Part(ABC):
    """A frozen dataclass. `prefix` is its name in a checkpoint, and its weights' names lie within that."""

    can_tile: ClassVar[bool] = False
    """Whether its module heeds `Context.tile`."""

    @abstractmethod
    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]: ...

    @abstractmethod
    def build(self, loader: Any, prefix: str, layer: int) -> nn.Module: ...

    @abstractmethod
    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        """Of training: the sum of its operations'."""

    def remembered(self, load: Load, layer: int) -> int:
        """The bytes that it keeps beside those, even if the layer is recomputed."""
        return 0

    def reads(self, layer: int) -> int:
        """The earliest layer of which it needs more than the residual stream. They share a pipeline stage."""
        return layer

    def on_host(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The names and shapes of what it reads through `Source.table`, and holds on no GPU."""
        yield from ()

    def divided(self) -> dict[str, int]:
        """What tensor ranks must share out evenly, by the name that a refusal gives it."""
        return {}

    def head_sizes(self) -> Iterator[tuple[int, int]]:
        """Those of the keys and values that it attends over in training."""
        yield from ()

    def keys_chosen(self) -> int:
        """The most that a query of sparse attention sees, or 0."""
        return 0

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        """One rank's stores that have an entry for each token."""
        yield from ()

    def windows(self) -> Iterator[tuple[str, int]]:
        """Those of these stores of which it reads only the latest tokens, with how many."""
        yield from ()

    def state(self, tp: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        """One rank's stores that have an entry for each sequence, with its shape. They are in fp32."""
        yield from ()

    def sampling_bytes(self, longest: int) -> int:
        """The temporaries of one row of an engine's step, where they are large."""
        return 0

    def scoring_bytes(self, longest: int) -> int:
        """Those of an indexer's scores and of sorting them, which `ROWS_TO_SCORE` rows have at a time."""
        return 0


class Mixer(Part):
    """The part of a layer in which tokens meet."""

    module: ClassVar[str] = "self_attn"
    """What the checkpoint calls it within a layer."""
