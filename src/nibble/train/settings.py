"""The settings of `nibble sft` and `rl`. docs/training.md says what each one does."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nibble.data.settings import TemplateSettings
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.settings import Stop, TopK, TopP
from nibble.sampling.sglang.settings import SglangSettings

LARGEST = 3e38  # In fp32.

Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=2**24)]
"""Of things in one step. Without a limit, a slip would hang until memory ran out."""


class TrainSettings(TemplateSettings):
    may_change: ClassVar[tuple[str, ...]] = ()
    """Which of a subclass's own settings a resumed run may have changed."""

    steps: PositiveInt = 100
    epochs: Annotated[float, Field(gt=0, le=2**24)] | None = None
    seed: NonNegativeInt = 0
    lr: PositiveFloat = 2e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: PositiveFloat = 1.0
    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    micro_batch_tokens: Count = 4096
    save_seconds: NonNegativeFloat = 300
    held_out: Fraction = 0.05
    evaluate_every: PositiveInt = 20
    max_length: PositiveInt = 4096
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()

    def lasting(self, rows: int, rows_a_step: int) -> Self:
        """With `epochs` turned into `steps`. If both were given, the run ends with the first to run out."""
        if self.epochs is None:
            return self
        steps = math.ceil(round(self.epochs * rows, 6) / rows_a_step) or 1  # 0.07 * 100 is not 7.
        return self.model_copy(
            update={"steps": min(steps, self.steps) if "steps" in self.model_fields_set else steps}
        )

    def rate(self, step: int) -> float:
        warm = min(step / max(self.warmup_steps, 1), 1.0)
        if self.decay == "cosine" and step > self.warmup_steps:
            done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        return self.lr * min(warm, 1 - (step - 1) / self.steps if self.decay == "linear" else 1.0)


class SftSettings(TrainSettings):
    batch_size: Count = 16


class RlSettings(TrainSettings):
    """The defaults are DAPO. GRPO is dynamic_sampling=false, clip_high=0.2 and token_level_loss=false."""

    may_change = ("patience_seconds", *(f"engine.{name}" for name in EngineSettings.model_fields))

    lr: PositiveFloat = 1e-4
    group_size: Annotated[int, Field(ge=2, le=2**24)] = 16
    groups: Count = 1
    updates: Count = 1
    temperature: PositiveFloat = 1.0
    top_k: TopK = 0
    top_p: TopP = 1.0
    stop: Stop = ()
    max_tokens: PositiveInt = 256
    max_turns: PositiveInt = 100
    discount: Annotated[float, Field(ge=0, le=1)] | None = None
    patience_seconds: NonNegativeFloat = 0.5
    dynamic_sampling: bool = True
    max_draws: PositiveInt = 4
    clip_low: Fraction = 0.2
    clip_high: Annotated[float, Field(ge=0, le=LARGEST)] = 0.28
    token_level_loss: bool = True
    fixed_length_loss: bool = False
    scale_advantages: bool = True
    ratio: Literal["token", "sequence"] = "token"
    surrogate: Literal["ppo", "cispo"] = "ppo"
    entropy_bonus: NonNegativeFloat = 0.0
    kl_coefficient: NonNegativeFloat = 0.0
    max_lag: Annotated[int, Field(ge=0, le=1)] = 0
    max_step_kl: PositiveFloat | None = None
    importance_cap: Annotated[float, Field(ge=1, le=LARGEST)] = 2.0
    split_gradients: bool = True
    evaluation_samples: Annotated[int, Field(ge=0, le=2**24)] = 64
    scratch_gb: Annotated[float, Field(ge=0, le=LARGEST)] = 1.0
    overlong_tokens: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    mask_truncated: bool = False
    accept_new_reward: bool = False
    reward_seconds: PositiveFloat = 60.0
    solved_reward: float = 1.0
    engine: EngineSettings = EngineSettings()
    sglang: SglangSettings = SglangSettings()

    @model_validator(mode="after")
    def _lengths_fit(self) -> Self:
        if self.overlong_tokens > self.max_tokens:
            raise ValueError(f"overlong_tokens cannot exceed max_tokens, which is {self.max_tokens}")
        return self
