"""A rig's file, checked, and the runs that it describes. The Snakefile reads nothing else."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from nibble.errors import Refusal
from nibble.experiment.jobs import Job
from nibble.experiment.settings import BaseSettings, RlCommandSettings, TrialSettings
from nibble.quantization.settings import Method
from nibble.settings import Settings, flatten, merge, read_yaml
from nibble.train.settings import SftSettings

Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Changes = dict[str, Any]
Pack = Literal["experts", "all"]
STAGES = ("base", "sft", "rl")


class Arm(Settings):
    """The rig's run, with some settings changed."""

    seeds: tuple[NonNegativeInt, ...] = ()
    """By default, the rig's seed."""
    quantized: bool = True
    """Whether it trains on the NVFP4 base, and not on the bf16 one."""
    base: Changes = Field(default_factory=dict)
    """Changes to the rig's `base`."""
    sft: Changes = Field(default_factory=dict)
    """Changes to its `sft`."""
    rl: Changes = Field(default_factory=dict)
    """Changes to its `rl`."""


class Point(Settings):
    seeds: tuple[NonNegativeInt, ...]
    """The seeds to run."""
    rl: Changes
    """Changes to each arm's `rl`."""


class Sweep(Settings):
    """Some of the study's arms, at other RL settings and on other seeds."""

    arms: tuple[Name, ...] = ()
    """The study's arms to run at each point."""
    rl: Changes = Field(default_factory=dict)
    """Changes to their `rl`, for every point."""
    points: tuple[Point, ...] = ()
    """A list of the settings to try."""


class Sighted(Settings):
    """The runs of a Mario who sees. They share no model and no setting with the rig's own."""

    seeds: tuple[NonNegativeInt, ...] = ()
    """By default, the rig's seed."""
    base: BaseSettings = BaseSettings()
    """Of pre-training."""
    rl: RlCommandSettings = RlCommandSettings()
    """Of RL."""
    trial: TrialSettings = TrialSettings()
    """Of the trial."""


class Disk(Settings):
    """Of the model in either form, and the most that one run holds at a time."""

    bf16: PositiveInt
    """The unquantized model."""
    nvfp4: PositiveInt
    """The packed model."""
    run: PositiveInt
    """The most that one run holds at a time."""


class Rig(Settings):
    rig: Name
    """The rig's name, which is that of its file. `--config rig=` takes a name or a `FILE.yaml`."""
    folder: str = "results/runs"
    """Its runs go in a folder of that name, under this one."""
    seed: NonNegativeInt = 0
    """Of the rig's own run."""
    threads: PositiveInt = 1
    """The threads of each of the trainer's processes, which also score Mario's plans."""
    model: Annotated[str, Field(pattern=r"^[^-]")] | None = None
    """A folder or Hub name, in place of a base that `nibble base` makes."""
    packed: bool | None = None
    """Whether that is in NVFP4 already. Unset, it goes by a folder's config or a Hub model's name. It is
    checked before the weights are downloaded."""
    layers: PositiveInt | None = None
    """Keep this many of its layers. Only the shards that hold them are downloaded."""
    pack: Pack = "all"
    """Whether to quantize the routed `experts`, or `all` linear layers."""
    rounding: Method = "nearest"
    """How the base is rounded."""
    calibration: str | None = None
    """A file of text or chats, for calibrated rounding."""
    memory_tokens: PositiveInt = 768
    """The tokens of the micro-batch whose memory is measured."""
    memory_glm52: Pack | None = None
    """Also measure one rank of the whole GLM-5.2, packed in this way."""
    ranks: PositiveInt = 1
    """The trainer's processes."""
    sampler: Annotated[str, Field(pattern=r"^(embedded|sglang|https?://\S+)$")] = "embedded"
    """`embedded`, `sglang`, or the URL of a running SGLang."""
    jobs: dict[Literal["base", "quantize", "memory", "sft", "rl"], Job] = Field(default_factory=dict)
    """What each of the stages `base`, `quantize`, `memory`, `sft` and `rl` asks of Slurm. Other rules run
    beside Snakemake."""
    disk_gb: Disk | None = None
    """For the dry run's estimate."""
    training: Changes = Field(default_factory=dict)
    """Settings for both `sft` and `rl`."""
    base: BaseSettings = BaseSettings()
    """The settings of `nibble base`."""
    sft: SftSettings = SftSettings()
    """The settings of `nibble sft`."""
    rl: RlCommandSettings = RlCommandSettings()
    """The settings of `nibble rl`."""
    study: dict[Name, Arm] = Field(default_factory=dict)
    """The study's arms by name. Each is the rig's run on some seeds, with some settings changed."""
    default_arms: tuple[Name, ...] = ()
    """The arms that the default target runs, each at its first seed."""
    reuse_main_run: bool = False
    """Arms share the rig's own SFT, and its RL, where their settings are the same."""
    sweep: Sweep = Sweep()
    """Some of the arms, at other RL settings and on other seeds."""
    sighted: Sighted | None = None
    """The runs of a Mario who sees. They share no model and no setting with the rig's own."""

    @model_validator(mode="before")
    @classmethod
    def _share_training_settings(cls, values: Any) -> Any:
        if isinstance(shared := values.get("training"), Mapping):
            return merge({"sft": shared, "rl": shared}, values)
        return values

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        """What would otherwise fail after a download and a wait in the queue."""
        if self.model and self.base.model_fields_set:
            raise ValueError("give model, or settings for a base to make, and not both")
        is_path = self.model and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.model)
        if is_path and not Path(self.model or "").expanduser().is_dir():
            raise ValueError(f"model: there is no folder {self.model}")
        if not self.model and (self.layers or self.packed is not None):
            raise ValueError("layers and packed describe a model, and the rig names none")
        if self.calibration and self.rounding != "calibrated":
            raise ValueError(f"calibration needs rounding calibrated, not {self.rounding}")
        if self.calibration and not Path(self.calibration).expanduser().is_file():
            raise ValueError(f"calibration: there is no file {self.calibration}")
        if unknown := [name for name in self.default_arms if name not in self.study]:
            raise ValueError(f"default_arms: the study has no arm {unknown[0]!r}")
        for stage, layout in (("sft", self.sft.model.parallel), ("rl", self.rl.model.parallel)):
            if self.ranks % (needed := math.lcm(layout.tp, layout.ep * layout.etp)):
                raise ValueError(
                    f"{stage}.model.parallel needs a multiple of {needed} ranks, not {self.ranks}"
                )
        for name, job in self.jobs.items():
            if name in ("sft", "rl") and 0 < job.gpus < self.ranks:
                raise ValueError(f"jobs.{name} has {job.gpus} GPUs for {self.ranks} ranks")
            if job.nodes == 2 and (name != "rl" or self.sampler != "sglang"):
                raise ValueError(f"jobs.{name}: only rl with the sampler sglang can use a second node")
        if self.sampler != "embedded" and self.sft.lora != self.rl.lora:
            raise ValueError("SGLang has to know the warm start's LoRA: set it under training.lora")
        return self

    @property
    def has_two_nodes(self) -> bool:
        return "rl" in self.jobs and self.jobs["rl"].nodes == 2


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in sorted(flatten(values))]


@dataclass(frozen=True)
class Run:
    folder: str
    seed: int
    quantized: bool
    rig: Rig

    def arguments(self, stage: str) -> list[str]:
        """The stage's settings, for its `nibble` command. A base model is the same under every seed."""
        values = getattr(self.rig, stage).model_dump(mode="json", exclude_unset=True)
        if stage == "base":
            return as_overrides(values)
        flags = [f"--gpus={self.rig.ranks}"] if self.rig.ranks > 1 else []
        if stage == "rl" and self.rig.sampler != "embedded" and not self.rig.has_two_nodes:
            flags.append(f"--sampler={self.rig.sampler}")
        return flags + as_overrides(values | {"seed": self.seed})

    @property
    def demo_arguments(self) -> list[str]:
        mario = self.rig.rl.mario
        prompt = [f"--prompt={mario.prompt}"] if "prompt" in mario.model_fields_set else []
        return [f"--seed={self.seed}", *(f"--level={level}" for level in mario.levels), *prompt]

    @property
    def memory_arguments(self) -> list[str]:
        values = self.rig.sft.model_dump(mode="json", exclude_unset=True, include={"model", "lora"})
        return ["--tokens", str(self.rig.memory_tokens), *as_overrides(values)]

    def repeats(self, other: Self) -> bool:
        mine, theirs = ([run.rig.model_dump(include=set(STAGES)), run.seed] for run in (self, other))
        return mine == theirs and self.quantized == other.quantized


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
        self.root = f"{os.path.expanduser(self.rig.folder)}/{self.rig.rig}"  # noqa: PTH111 (Path would respell it)
        self.main = Run(self.root, self.rig.seed, True, self.rig)
        self.comes_packed = _looks_packed(self.rig.model) if self.rig.packed is None else self.rig.packed
        if self.comes_packed and self.rig.rounding != "nearest":
            raise Refusal(f"rounding: {self.rig.model} comes packed, so there is nothing to round")
        self.left_out = [
            name for name, arm in self.rig.study.items() if self.comes_packed and not arm.quantized
        ]
        self.study = {
            name: list(self._runs(f"study/{name}", arm))
            for name, arm in self.rig.study.items()
            if name not in self.left_out
        }
        self.default_runs = [self.study[name][0] for name in self.rig.default_arms if name in self.study]
        self.sweep = [run for point in self.rig.sweep.points for run in self._sweep_runs(point)]

    @cached_property
    def variants(self) -> dict[str, Run]:
        every = (run for runs in (*self.study.values(), self.sweep) for run in runs)
        return {run.folder: run for run in every if run.folder not in self.twins}

    @cached_property
    def twins(self) -> list[str]:
        """The study's folders that link to the rig's own run, since they would only repeat it."""
        runs = (run for arm in self.study.values() for run in arm)
        return [run.folder for run in runs if self.rig.reuse_main_run and run.repeats(self.main)]

    @property
    def study_plan(self) -> str:
        arms = {name: [run.seed for run in runs] for name, runs in self.study.items()}
        return json.dumps({"format_version": 1, "arms": arms})

    @property
    def fetch_arguments(self) -> list[str]:
        layers = [f"--layers={self.rig.layers}"] if self.rig.layers else []
        return ["--packed" if self.comes_packed else "--unpacked", *layers]

    @property
    def calibration_files(self) -> list[str]:
        return [str(Path(self.rig.calibration).expanduser())] if self.rig.calibration else []

    @property
    def rounding_arguments(self) -> list[str]:
        flags = [f"--rounding={self.rig.rounding}"] if self.rig.rounding != "nearest" else []
        return flags + [f"--calibration={file}" for file in self.calibration_files]

    @property
    def doctor_arguments(self) -> list[str]:
        rig = self.rig
        flags = [f"--out={self.root}", *(["--sampler=sglang"] if rig.sampler == "sglang" else [])]
        if rig.model and not rig.layers:  # Before its cut, a model says nothing of the adapter's size.
            flags.append(f"--model={Path(rig.model).expanduser()}")
        if rig.has_two_nodes:
            flags.append(f"--save-minutes={rig.jobs['rl'].save_minutes}")
        return flags + as_overrides(
            rig.rl.model_dump(mode="json", exclude_unset=True, include={"model", "lora", "sglang"})
        )

    @property
    def sighted_seeds(self) -> tuple[int, ...]:
        return (self.rig.sighted and self.rig.sighted.seeds) or (self.rig.seed,)

    def sighted_arguments(self, stage: str, seed: int) -> list[str]:
        values = getattr(self.rig.sighted, stage).model_dump(mode="json", exclude_unset=True)
        return as_overrides(values | {"seed": seed})

    def resources(self, rule: Any) -> dict[str, int | str]:
        return self.rig.jobs[rule].resources if rule in self.rig.jobs else {}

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

        first = [self.main] if run is self.main or self.rig.reuse_main_run else []
        owner = next(r for r in (*first, *self.variants.values()) if key(r) == key(run))
        return f"{owner.folder}/sft/adapter"

    def _sweep_runs(self, point: Point) -> Iterator[Run]:
        label = "-".join(f"{key}{value}" for key, value in flatten(point.rl))
        for name in self.rig.sweep.arms:
            if not (arm := self.rig.study.get(name)):
                raise Refusal(f"sweep.arms: the study has no arm {name!r}")
            changed = arm.model_copy(
                update={"seeds": point.seeds, "rl": merge(merge(arm.rl, self.rig.sweep.rl), point.rl)}
            )
            yield from self._runs(f"sweep/{label}/{name}", changed)

    def _runs(self, path: str, arm: Arm) -> Iterator[Run]:
        values = self.rig.model_dump(
            exclude_unset=True, exclude={"study", "default_arms", "sweep", "sighted"}
        )
        try:
            rig = Rig.parse(merge(values, {stage: getattr(arm, stage) for stage in STAGES}))
        except Refusal as error:
            raise Refusal(f"{path}: {error}") from None
        seeds = arm.seeds or (self.rig.seed,)
        return (Run(f"{self.root}/{path}/seed{seed}", seed, arm.quantized, rig) for seed in seeds)


def _looks_packed(model: str | None) -> bool:
    """A dry run downloads nothing, so a Hub model is judged by its name. `nibble fetch` checks the guess."""
    config = Path(model or "", "config.json").expanduser()
    if model and config.is_file():
        declared = config.read_bytes().lower()
        return config.with_name("hf_quant_config.json").exists() or b"nvfp4" in declared
    return "nvfp4" in (model or "").lower()
