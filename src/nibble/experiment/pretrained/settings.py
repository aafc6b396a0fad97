"""The `pretrained` section of a rig's file."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from nibble.experiment.pretrained.exercises import ROWS, Exercise
from nibble.quantization.settings import Method
from nibble.settings import Settings
from nibble.train.settings import RlSettings, SftSettings


class Subject(Settings):
    model: Annotated[str, Field(pattern=r"^[^-]")]
    """A folder or Hub name of an unquantized model."""
    exercise: Exercise
    """What it learns: to name the `largest` of three numbers, or to file `orders`."""
    sft: SftSettings = SftSettings()
    """The settings of `nibble sft`."""
    rl: RlSettings | None = None
    """The settings of `nibble rl`, which starts from SFT's adapter. Unset, there is no RL."""

    @model_validator(mode="after")
    def _has_a_reward(self) -> Self:
        if self.rl and (self.exercise, "rl") not in ROWS:
            raise ValueError(f"the exercise {self.exercise} has no reward, and so takes no rl")
        return self

    @property
    def stages(self) -> tuple[str, ...]:
        return ("sft", "rl") if self.rl else ("sft",)


class Pretrained(Settings):
    seeds: tuple[NonNegativeInt, ...] = ()
    """By default, the rig's seed."""
    roundings: Annotated[tuple[Method, ...], Field(min_length=1)] = ("nearest", "calibrated")
    """Each gives an NVFP4 copy of each model, which is compared with the model itself."""
    models: Annotated[dict[Annotated[str, Field(pattern=r"^\w+$")], Subject], Field(min_length=1)]
    """The models, each under a short name."""

    @property
    def arms(self) -> dict[str, Subject]:
        precisions = ("bf16", *self.roundings)
        return {f"{name}-{each}": subject for name, subject in self.models.items() for each in precisions}

    def plan(self, default_seed: int) -> dict[str, Any]:
        """For `study/plan.json`: which runs to expect, and which arms each precision claim compares."""
        pairs = [
            {"stage": stage, "packed": f"{name}-{rounding}", "plain": f"{name}-bf16"}
            for name, subject in self.models.items()
            for stage in subject.stages
            for rounding in self.roundings
        ]
        return {"arms": dict.fromkeys(self.arms, self.seeds or [default_seed]), "pairs": pairs}
