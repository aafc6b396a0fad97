"""The runs that a rig describes, and each command's arguments. The Snakefile reads nothing else."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nibble.errors import Refusal
from nibble.experiment.own_inputs import OwnInputs, adapted
from nibble.experiment.rigs import STAGES, Arm, Point, Rig
from nibble.settings import flatten, merge, read_yaml


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in sorted(flatten(values))]


@dataclass(frozen=True)
class PlannedRun:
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
        kind = [f"--kind={self.rig.demos}"] if self.rig.demos != "sft" else []
        return [f"--seed={self.seed}", *(f"--level={level}" for level in mario.levels), *prompt, *kind]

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
        values, self.left_out = adapted(read_yaml(file), config)
        self.rig = rig = Rig.parse(merge(values, {**config, "rig": file.stem}))
        self.own = OwnInputs(rig.task, rig.tools, rig.data, rig.eval_data, rig.sft_data)
        self.root = f"{os.path.expanduser(self.rig.folder)}/{self.rig.rig}"  # noqa: PTH111 (Path would respell it)
        self.main = PlannedRun(self.root, self.rig.seed, True, self.rig)
        self.comes_packed = _looks_packed(self.rig.model) if self.rig.packed is None else self.rig.packed
        if self.comes_packed and self.rig.rounding != "nearest":
            raise Refusal(f"rounding: {self.rig.model} comes quantized, so there is nothing to round")
        for name, arm in rig.study.items():
            if self.comes_packed and not arm.quantized:
                self.left_out[name] = f"{rig.model} has no bf16 weights"
        self.study = {
            name: list(self._runs(f"study/{name}", arm))
            for name, arm in self.rig.study.items()
            if name not in self.left_out
        }
        self.default_runs = [self._default_run(name) for name in self.rig.default_arms if name in self.study]
        self.sweep = [run for point in self.rig.sweep.points for run in self._sweep_runs(point)]
        by_folder = {run.folder: run for run in self.sweep}
        if clash := next((run for run in self.sweep if run != by_folder[run.folder]), None):
            raise Refusal(f"sweep.points: two that differ would share the folder {clash.folder}")
        self.interventions = [run for name in rig.intervene for run in self._intervened(name)]

    @cached_property
    def variants(self) -> dict[str, PlannedRun]:
        every = (run for runs in (*self.study.values(), self.default_runs, self.sweep) for run in runs)
        return {run.folder: run for run in every if run.folder not in self.twins}

    @cached_property
    def twins(self) -> list[str]:
        """The study's folders that link to the rig's own run, since they would only repeat it."""
        runs = (run for arm in self.study.values() for run in arm if run not in self.interventions)
        links = self.rig.reuse_main_run and self.rig.plays_mario  # The rule's output is the referee's.
        return [run.folder for run in runs if links and run.repeats(self.main)]

    @property
    def study_plan(self) -> str:
        if self.rig.pretrained:
            return json.dumps({"format_version": 1, **self.rig.pretrained.plan(self.rig.seed)})
        arms = {name: [run.seed for run in runs] for name, runs in self.study.items()}
        plan: dict[str, Any] = {"format_version": 1, "arms": arms}
        if "precision_arms" in self.rig.model_fields_set or not self.rig.has_sft:
            (packed, plain), stages = self.rig.precision_arms, ("sft", "rl") if self.rig.has_sft else ("rl",)
            plan["pairs"] = [{"stage": stage, "packed": packed, "plain": plain} for stage in stages]
        return json.dumps(plan)

    def last_product(self, folder: str) -> str:
        return f"{folder}/{'referee.json' if self.rig.plays_mario else 'rl/evaluation.json'}"

    def priority(self, run: PlannedRun) -> int:
        """Seed by seed, so that whatever has finished is paired."""
        seeds = sorted({each.seed for each in self.variants.values()})
        return 0 if run is self.main else -seeds.index(run.seed)

    @property
    def fetch_arguments(self) -> list[str]:
        cuts = [f"--{name}={size}" for name in ("layers", "vocabulary") if (size := getattr(self.rig, name))]
        return ["--packed" if self.comes_packed else "--unpacked", *cuts]

    @property
    def calibration_files(self) -> list[str]:
        return [str(Path(self.rig.calibration).expanduser())] if self.rig.calibration else []

    @property
    def rounding_arguments(self) -> list[str]:
        return [
            f"--rounding={self.rig.rounding}",
            *(f"--calibration={file}" for file in self.calibration_files),
        ]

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

    @property
    def pretrained_logs(self) -> list[str]:
        assert self.rig.pretrained
        return [
            f"{self.root}/study/{arm}/seed{seed}/{stage}/metrics.jsonl"
            for seed in self.rig.pretrained.seeds or (self.rig.seed,)
            for arm, subject in self.rig.pretrained.arms.items()
            for stage in subject.stages
        ]

    def pretrained_arguments(self, model: str, stage: str, seed: int) -> list[str]:
        assert self.rig.pretrained
        values = getattr(self.rig.pretrained.models[model], stage).model_dump(mode="json", exclude_unset=True)
        return as_overrides(values | {"seed": seed})

    def resources(self, rule: Any) -> dict[str, int | str]:
        return self.rig.jobs[rule].resources(self.rig.gpu_type) if rule in self.rig.jobs else {}

    def base(self, run: PlannedRun) -> str:
        """Runs with one base share the folder of the first of them."""
        owner = next(r for r in (self.main, *self.variants.values()) if _base_of(r) == _base_of(run))
        return f"{owner.folder}/base"

    def model(self, run: PlannedRun) -> str:
        return self.base(run).removesuffix("base") + ("nvfp4" if run.quantized else "base")

    def warm_start(self, run: PlannedRun) -> str:
        """Variants that differ only in RL share the SFT of the first of them."""

        def key(run: PlannedRun) -> Any:
            return self.model(run), run.seed, run.rig.sft, run.demo_arguments

        first = [self.main] if run is self.main or self.rig.reuse_main_run else []
        owner = next(r for r in (*first, *self.variants.values()) if key(r) == key(run))
        return f"{owner.folder}/sft/adapter"

    def _intervened(self, name: str) -> list[PlannedRun]:
        runs = {run.seed: run for run in self.study.get(name, ())}
        if name not in self.left_out and (absent := set(self.rig.intervene[name]) - runs.keys()):
            raise Refusal(f"intervene: the study has no arm {name!r} with seed {min(absent)}")
        return [runs[seed] for seed in self.rig.intervene[name] if seed in runs]

    def _default_run(self, name: str) -> PlannedRun:
        first = self.study[name][0]
        if not self.rig.default_arms_share_seed:
            return first
        return replace(first, folder=f"{self.root}/study/{name}/seed{self.rig.seed}", seed=self.rig.seed)

    def _sweep_runs(self, point: Point) -> Iterator[PlannedRun]:
        if point.model and self.comes_packed:
            raise Refusal(
                f"sweep.points: {self.rig.model} comes quantized, so no point can name another model"
            )
        named = {"model-": Path(point.model).name} if point.model else {}
        label = "-".join(f"{key}{value}" for key, value in flatten({**named, **point.rl, "sft": point.sft}))
        label = re.sub(r"[^\w.-]+", "_", label) or "unchanged"
        names = point.arms or self.rig.sweep.arms
        if unknown := [name for name in names if name not in self.rig.study]:
            raise Refusal(f"sweep.arms: the study has no arm {unknown[0]!r}")
        for name, arm in ({name: self.rig.study[name] for name in names} or {"main": Arm()}).items():
            if name not in self.left_out:
                rl, sft = merge(merge(arm.rl, self.rig.sweep.rl), point.rl), merge(arm.sft, point.sft)
                changed = arm.model_copy(update={"seeds": point.seeds, "rl": rl, "sft": sft})
                yield from self._runs(f"sweep/{label}/{name}", changed, point.model)

    def _runs(self, path: str, arm: Arm, model: str | None = None) -> Iterator[PlannedRun]:
        values = self.rig.model_dump(
            exclude_unset=True,
            exclude={"study", "precision_arms", "intervene", "default_arms", "sweep", "sighted"},
        )
        if arm.sft and not self.rig.has_sft:
            raise Refusal(f"{path}: it changes sft, and the rig has no sft_data")
        changes = {stage: getattr(arm, stage) for stage in STAGES} | ({"model": model} if model else {})
        try:
            rig = Rig.parse(merge(values, changes))
        except Refusal as error:
            raise Refusal(f"{path}: {error}") from None
        seeds = arm.seeds or (self.rig.seed,)
        return (PlannedRun(f"{self.root}/{path}/seed{seed}", seed, arm.quantized, rig) for seed in seeds)


def _base_of(run: PlannedRun) -> Any:
    return run.rig.base, run.rig.model


def _looks_packed(model: str | None) -> bool:
    """A dry run downloads nothing, so a Hub model is judged by its name. `nibble fetch` checks the guess."""
    config = Path(model or "", "config.json").expanduser()
    if model and config.is_file():
        declared = config.read_bytes().lower()
        return config.with_name("hf_quant_config.json").exists() or b"nvfp4" in declared
    return "nvfp4" in (model or "").lower()
