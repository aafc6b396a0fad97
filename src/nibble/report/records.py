"""The small JSON files of a run, as far as a report reads them."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError


class Unreadable(Exception):
    """A file that a report leaves out, with a warning. The message names the file and the cause."""


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    format_version: Literal[1] = 1


class RunRecord(Record):
    kind: Literal["sft", "rl", "dpo", "distill"]
    seed: int | None = None
    model: str | None = None
    adapter: str | None = None
    data: Any = None
    reward: Any = None
    teacher: str | None = None
    digests: dict[str, str | None] = {}
    commit: str | None = None
    hardware: dict[str, Any] = {}
    given: list[str] = []
    adapts_experts: bool | None = None
    ended_by_callback: int | None = None
    settings: dict[str, Any]


class Sampled(Record):
    samples: int
    reward_mean: float
    held_out: bool = False
    clear_rate: float | None = None


class Greedy(Record):
    text: str
    reward: float
    solved: bool | None = None


class Evaluation(Record):
    before: Sampled | None = None
    after: Sampled | None = None
    greedy: Greedy | None = None


class Variant(Record):
    name: Literal["bf16", "two-layouts", "one-layout"]
    measured: bool
    emulated: bool = False
    weights_gb: float | None = None
    peak_gb: float | None = None
    planned_weights_gb: float | None = None
    planned_peak_gb: float | None = None

    @property
    def measured_weights_gb(self) -> float | None:
        return self.weights_gb if self.measured else None

    @property
    def measured_peak_gb(self) -> float | None:
        return self.peak_gb if self.measured else None


class Memory(Record):
    model: str
    device: str
    full_size: bool
    tokens: int | None = None
    layout: dict[str, int] = {}
    commit: str | None = None
    variants: list[Variant] = Field(min_length=1)


def read_record[R: Record](path: Path, shape: type[R]) -> R:
    try:
        return shape.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        raise Unreadable(f"{path} is missing") from None
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise Unreadable(f"{path} cannot be read: {field}{': ' if field else ''}{first['msg']}") from None
