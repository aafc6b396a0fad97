"""A rig's file, checked."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from nibble.experiment.jobs import GpuType, SlurmJob
from nibble.experiment.own_inputs import MARIO
from nibble.experiment.pretrained.settings import Pretrained
from nibble.experiment.settings import BaseSettings, TrialSettings
from nibble.quantization.settings import Method
from nibble.settings import Settings, merge
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.settings import SftSettings

Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]
Changes = dict[str, Any]
Pack = Literal["experts", "all"]
Model = Annotated[str, Field(pattern=r"^[^-]")]
OneOrMore = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
STAGES = ("base", "sft", "rl")
PRETRAINED_KEYS = {"rig", "folder", "seed", "threads", "pack", "jobs", "gpu_type", "pretrained"}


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
    rl: Changes = Field(default_factory=dict)
    """Changes to each arm's `rl`."""
    sft: Changes = Field(default_factory=dict)
    """Changes to its `sft`."""
    arms: tuple[Name, ...] = ()
    """In place of the sweep's."""
    model: Model | None = None
    """In place of the rig's, and cut as that is."""


class Sweep(Settings):
    """Some of the study's arms, at other RL settings and on other seeds."""

    arms: tuple[Name, ...] = ()
    """The study's arms to run at each point. With none, it is the rig's own run, as `main`."""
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
    """The quantized model."""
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
    model: Model | None = None
    """A folder or Hub name, in place of a base that `nibble base` makes."""
    packed: bool | None = None
    """Whether that is in NVFP4 already. Unset, it goes by a folder's config or a Hub model's name. It is
    checked before the weights are downloaded."""
    layers: PositiveInt | None = None
    """Keep this many of its layers. Only the shards that hold them are downloaded."""
    vocabulary: PositiveInt | None = None
    """Keep this many of its tokens: the special ones and the commonest."""
    pack: Pack = "all"
    """Whether to quantize the routed `experts`, or `all` linear layers.

    Unset, a model under `pretrained` has its experts quantized, or all of it if it has none.
    """
    rounding: Method = "nearest"
    """How the base is rounded."""
    calibration: str | None = None
    """A file of text or chats, for calibrated rounding."""
    task: Annotated[OneOrMore, Field(min_length=1)] = (MARIO,)
    """What `nibble rl --task` takes, or a list of those."""
    tools: OneOrMore = ()
    """What its `--tool` takes."""
    data: str | None = None
    """Its `--data`: the prompts, or an environment's rows."""
    eval_data: str | None = None
    """Its `--eval-data`."""
    sft_data: str | None = None
    """Chats for SFT, in place of Mario's demonstrations. Another task without any has no SFT."""
    demos: Literal["sft", "opening"] = "sft"
    """The `--kind` of SFT's demonstrations: the best of many random plans, or copies of one `opening`."""
    memory_tokens: PositiveInt = 768
    """The tokens of the micro-batch whose memory is measured."""
    memory_layers: PositiveInt | None = None
    """Measure only so many of the model's first layers, where one rank could not hold them all."""
    memory_glm52: Pack | None = None
    """Also measure one rank of the whole GLM-5.2, quantized in this way."""
    ranks: PositiveInt = 1
    """The trainer's processes."""
    sampler: Annotated[str, Field(pattern=r"^(embedded|sglang|https?://\S+)$")] = "embedded"
    """`embedded`, `sglang`, or the URL of a running SGLang."""
    jobs: dict[Literal["base", "quantize", "memory", "sft", "rl"], SlurmJob] = Field(default_factory=dict)
    """What each of the stages `base`, `quantize`, `memory`, `sft` and `rl` asks of Slurm. Other rules run
    beside Snakemake."""
    gpu_type: GpuType | None = None
    """The type of GPU that its jobs ask for, as `sinfo -o %G` names it."""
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
    with_model: Changes = Field(default_factory=dict)
    """Changes to the rig under `--config model=NAME`."""
    with_task: Changes = Field(default_factory=dict)
    """Changes to the rig under `--config task=FILE.py:NAME`."""
    study: dict[Name, Arm] = Field(default_factory=dict)
    """The study's arms by name. Each is the rig's run on some seeds, with some settings changed."""
    precision_arms: tuple[Name, Name] = ("nvfp4", "bf16")
    """The quantized arm and the unquantized one that the claims on precision compare."""
    intervene: dict[Name, tuple[NonNegativeInt, ...]] = Field(default_factory=dict)
    """By arm, the seeds on which `snakemake intervene` runs `nibble intervene`."""
    default_arms: tuple[Name, ...] = ()
    """The arms that the default target runs, each at its first seed."""
    default_arms_share_seed: bool = False
    """They run at the rig's seed instead, and so pair with its own run."""
    reuse_main_run: bool = False
    """Arms share the rig's own SFT, and its RL, where their settings are the same."""
    sweep: Sweep = Sweep()
    """Some of the arms, at other RL settings and on other seeds."""
    sighted: Sighted | None = None
    """The runs of a Mario who sees. They share no model and no setting with the rig's own."""
    pretrained: Pretrained | None = None
    """Pretrained models that decide the precision claims. Such a rig plays no Mario."""

    @model_validator(mode="before")
    @classmethod
    def _share_training_settings(cls, values: Any) -> Any:
        if isinstance(shared := values.get("training"), Mapping):
            return merge({"sft": shared, "rl": shared}, values)
        return values

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        """What would otherwise fail after a download and a wait in the queue."""
        if self.pretrained and (idle := sorted(self.model_fields_set - PRETRAINED_KEYS)):
            raise ValueError(
                f"{idle[0]} has no effect beside pretrained, where each model has its own settings"
            )
        if self.model and self.base.model_fields_set:
            raise ValueError("give model, or settings for a base to make, and not both")
        is_path = self.model and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.model)
        if is_path and not Path(self.model or "").expanduser().is_dir():
            raise ValueError(f"model: there is no folder {self.model}")
        if not self.model and (self.layers or self.vocabulary or self.packed is not None):
            raise ValueError("layers, vocabulary and packed describe a model, and the rig names none")
        if self.calibration and self.rounding != "calibrated":
            raise ValueError(f"calibration needs rounding calibrated, not {self.rounding}")
        if self.calibration and not Path(self.calibration).expanduser().is_file():
            raise ValueError(f"calibration: there is no file {self.calibration}")
        if unknown := [name for name in self.default_arms if name not in self.study]:
            raise ValueError(f"default_arms: the study has no arm {unknown[0]!r}")
        if "precision_arms" in self.model_fields_set:
            packed, plain = map(self.study.get, self.precision_arms)
            if not (packed and plain and packed.quantized and not plain.quantized):
                raise ValueError(
                    "precision_arms takes a quantized arm of the study, and then one that is not"
                )
        for stage, layout in (("sft", self.sft.model.parallel), ("rl", self.rl.model.parallel)):
            if self.ranks % (needed := layout.ranks):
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

    @model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if self.plays_mario and (idle := sorted(self.model_fields_set & {"tools", "data", "eval_data"})):
            raise ValueError(f"Mario takes no {idle[0]}; name your own task with task=FILE.py:NAME")
        if not self.plays_mario and MARIO in self.task:
            raise ValueError("task: mario stands alone")
        if not self.plays_mario and MARIO in self.rl.model_fields_set | self.base.model_fields_set:
            raise ValueError("mario.* has no effect on another task")
        if "demos" in self.model_fields_set and not self.has_demos:
            raise ValueError("demos has no effect beside sft_data or another task")
        if self.eval_data and not self.data:
            raise ValueError("eval_data takes the place of rows held out from data, and there is no data")
        if not (self.plays_mario or self.model or Path(self.sft_data or "").expanduser().is_file()):
            raise ValueError("a task of your own needs a model, or a file as sft_data to pre-train a base on")
        if self.gpu_type and not any(job.gpus for job in self.jobs.values()):
            raise ValueError("gpu_type has no effect, since none of the rig's jobs asks for a GPU")
        return self

    @property
    def plays_mario(self) -> bool:
        return self.task == (MARIO,)

    @property
    def has_demos(self) -> bool:
        return self.plays_mario and not self.sft_data

    @property
    def has_sft(self) -> bool:
        return self.plays_mario or bool(self.sft_data)

    @property
    def has_two_nodes(self) -> bool:
        return "rl" in self.jobs and self.jobs["rl"].nodes == 2
