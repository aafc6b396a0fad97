"""A rig's file, checked, and the runs that it describes. The Snakefile reads nothing else."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from nibble.errors import Refusal
from nibble.settings import Settings, flatten, merge, read_yaml
from nibble.train.settings import BaseSettings, RlSettings, SftSettings

Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Changes = dict[str, Any]
STAGES = ("base", "sft", "rl")


class Arm(Settings):
    """The rig's run, with some settings changed."""

    seeds: tuple[NonNegativeInt, ...]
    quantized: bool = True
    base: Changes = Field(default_factory=dict)
    sft: Changes = Field(default_factory=dict)
    rl: Changes = Field(default_factory=dict)


class Point(Settings):
    seeds: tuple[NonNegativeInt, ...]
    rl: Changes


class Sweep(Settings):
    """Some of the study's arms, at other RL settings and on other seeds."""

    arms: tuple[Name, ...] = ()
    points: tuple[Point, ...] = ()


class Rig(Settings):
    rig: Name
    folder: str = "results/runs"
    seed: NonNegativeInt = 0
    threads: PositiveInt = 1
    pack: Literal["experts", "all"] = "all"
    memory_tokens: PositiveInt = 768
    base: BaseSettings = BaseSettings()
    sft: SftSettings = SftSettings()
    rl: RlSettings = RlSettings()
    study: dict[Name, Arm] = Field(default_factory=dict)
    sweep: Sweep = Sweep()


@dataclass(frozen=True)
class Run:
    folder: str
    seed: int
    quantized: bool
    rig: Rig

    def arguments(self, stage: str) -> list[str]:
        """The stage's settings, for its `nibble` command. A base model is the same under every seed."""
        values = getattr(self.rig, stage).model_dump(mode="json", exclude_unset=True)
        values |= {} if stage == "base" else {"seed": self.seed}
        return [f"--set={key}={json.dumps(value)}" for key, value in sorted(flatten(values))]

    @property
    def demo_arguments(self) -> list[str]:
        return [f"--seed={self.seed}", *(f"--level={level}" for level in self.rig.rl.mario.levels)]


class Runs:
    """The rig's own run, the study's and the sweep's, by folder."""

    def __init__(self, rigs: Path, config: Mapping[str, Any]) -> None:
        """`config` is Snakemake's: `rig` is a name or a YAML file, and the rest overrides that file."""
        name = str(config.get("rig", "laptop"))
        file = Path(name) if name.endswith((".yaml", ".yml")) else rigs / f"{name}.yaml"
        if not file.is_file():
            known = ", ".join(sorted(path.stem for path in rigs.glob("*.yaml")))
            raise Refusal(f"there is no rig {name}; the rigs are: {known}")
        self.rig = Rig.parse(merge(read_yaml(file), {**config, "rig": file.stem}))
        self.root = f"{self.rig.folder}/{self.rig.rig}"
        self.main = Run(self.root, self.rig.seed, True, self.rig)
        self.study = {name: list(self._runs(f"study/{name}", arm)) for name, arm in self.rig.study.items()}
        self.sweep = [run for point in self.rig.sweep.points for run in self._sweep_runs(point)]

    @cached_property
    def variants(self) -> dict[str, Run]:
        return {run.folder: run for runs in (*self.study.values(), self.sweep) for run in runs}

    @property
    def study_plan(self) -> str:
        return json.dumps(
            {"format_version": 1, "arms": {name: arm.seeds for name, arm in self.rig.study.items()}}
        )

    def base(self, run: Run) -> str:
        """Runs with one base share the folder of the first of them."""
        owner = next(r for r in (self.main, *self.variants.values()) if r.rig.base == run.rig.base)
        return f"{owner.folder}/base"

    def model(self, run: Run) -> str:
        return self.base(run).removesuffix("base") + ("nvfp4" if run.quantized else "base")

    def warm_start(self, run: Run) -> str:
        """Variants that differ only in RL share the SFT of the first of them."""

        def key(run: Run) -> Any:
            return self.model(run), run.seed, run.rig.sft, run.demo_arguments

        owner = run if run is self.main else next(r for r in self.variants.values() if key(r) == key(run))
        return f"{owner.folder}/sft/adapter"

    def _sweep_runs(self, point: Point) -> Iterator[Run]:
        label = "-".join(f"{key}{value}" for key, value in flatten(point.rl))
        for name in self.rig.sweep.arms:
            if not (arm := self.rig.study.get(name)):
                raise Refusal(f"sweep.arms: the study has no arm {name!r}")
            changed = arm.model_copy(update={"seeds": point.seeds, "rl": merge(arm.rl, point.rl)})
            yield from self._runs(f"sweep/{label}/{name}", changed)

    def _runs(self, path: str, arm: Arm) -> Iterator[Run]:
        values = self.rig.model_dump(exclude_unset=True, exclude={"study", "sweep"})
        try:
            rig = Rig.parse(merge(values, {stage: getattr(arm, stage) for stage in STAGES}))
        except Refusal as error:
            raise Refusal(f"{path}: {error}") from None
        return (Run(f"{self.root}/{path}/seed{seed}", seed, arm.quantized, rig) for seed in arm.seeds)
