"""The settings that the experiment adds to the trainer's: Mario's, `nibble base`'s and the trial's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nibble.data.settings import TemplateSettings
from nibble.model.settings import ModelSettings
from nibble.settings import Settings
from nibble.tasks.mario.engine import LEVELS
from nibble.tasks.mario.sighted.starts import MOST_UNSEEN
from nibble.train.settings import RlSettings, SftSettings

BLOCK = 16


class MarioSettings(Settings):
    levels: Annotated[tuple[str, ...], Field(min_length=1)] = ("1-1",)
    engine: Literal["fast", "nes-py"] = "fast"
    prompt: str = "Play {level}."


class RlCommandSettings(RlSettings):
    """All that `nibble rl` takes."""

    may_change = (*RlSettings.may_change, "mario.engine")

    mario: MarioSettings = MarioSettings()


class BaseShape(Settings):
    """A small GLM-5.2, under the names of its config.json."""

    num_hidden_layers: PositiveInt = 5
    first_k_dense_replace: NonNegativeInt = 3
    hidden_size: PositiveInt = 192
    intermediate_size: PositiveInt = 512
    moe_intermediate_size: PositiveInt = 96
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    num_attention_heads: PositiveInt = 4
    q_lora_rank: PositiveInt = 96
    kv_lora_rank: PositiveInt = 64
    qk_nope_head_dim: PositiveInt = 32
    qk_rope_head_dim: PositiveInt = 16
    v_head_dim: PositiveInt = 48
    index_n_heads: PositiveInt = 8
    index_head_dim: PositiveInt = 32
    index_topk: PositiveInt = 64

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for name, width in self:
            if name.endswith(("_size", "_rank", "_dim")) and width % BLOCK:
                raise ValueError(f"{name} is {width}, and NVFP4 needs widths that {BLOCK} divides")
        for small, large in (
            ("num_experts_per_tok", "n_routed_experts"),
            ("qk_rope_head_dim", "index_head_dim"),
        ):
            if getattr(self, small) > getattr(self, large):
                raise ValueError(f"{small} cannot exceed {large}")
        return self


class BaseSettings(SftSettings):
    steps: PositiveInt = 200
    batch_size: PositiveInt = 8
    lr: PositiveFloat = 2e-3
    warmup_steps: NonNegativeInt = 10
    decay: Literal["none", "linear"] = "linear"
    examples: PositiveInt = 1000
    deviation: PositiveFloat = 0.02
    head_deviation: PositiveFloat = 0.1
    shape: BaseShape = BaseShape()
    mario: MarioSettings = MarioSettings()


class TrialSettings(TemplateSettings):
    """Of `nibble sighted-trial`."""

    seed: NonNegativeInt = 0
    starts: Annotated[int, Field(ge=1, le=MOST_UNSEEN)] = 200
    other_levels: tuple[str, ...] = tuple(f"{world}-1" for world in range(2, 9))
    other_starts: Annotated[int, Field(ge=1, le=MOST_UNSEEN)] = 30
    refereed: NonNegativeInt = 20
    max_tokens: PositiveInt = 1
    max_turns: PositiveInt = 150
    model: ModelSettings = ModelSettings()

    @model_validator(mode="after")
    def _levels_exist(self) -> Self:
        if unknown := [level for level in self.other_levels if level not in LEVELS]:
            raise ValueError(f"other_levels: there is no level {unknown[0]!r:.40}; they run from 1-1 to 8-4")
        return self
