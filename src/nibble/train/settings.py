"""The settings of `nibble base`, `sft` and `rl`. docs/training.md says what each one does."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling.sglang.settings import SglangSettings
from nibble.settings import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]
BLOCK = 16


class TrainSettings(Settings):
    steps: PositiveInt = 100
    seed: NonNegativeInt = 0
    lr: PositiveFloat = 2e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: PositiveFloat = 1.0
    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "linear"] = "none"
    micro_batch_tokens: PositiveInt = 4096
    save_seconds: NonNegativeFloat = 300
    held_out: Fraction = 0.05
    evaluate_every: PositiveInt = 20
    max_length: PositiveInt = 4096
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    template_options: dict[str, Any] = Field(default_factory=lambda: {"enable_thinking": False})
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()

    def rate(self, step: int) -> float:
        warm = min(step / max(self.warmup_steps, 1), 1.0)
        return self.lr * min(warm, 1 - (step - 1) / self.steps if self.decay == "linear" else 1.0)


class SftSettings(TrainSettings):
    batch_size: PositiveInt = 16


class MarioSettings(Settings):
    levels: Annotated[tuple[str, ...], Field(min_length=1)] = ("1-1",)
    engine: Literal["fast", "nes-py"] = "fast"
    prompt: str = "Play {level}."


class RlSettings(TrainSettings):
    """The defaults are DAPO. GRPO is dynamic_sampling=false, clip_high=0.2 and token_level_loss=false."""

    lr: PositiveFloat = 1e-4
    group_size: Annotated[int, Field(ge=2)] = 16
    groups: PositiveInt = 1
    updates: PositiveInt = 1
    temperature: PositiveFloat = 1.0
    max_tokens: PositiveInt = 256
    dynamic_sampling: bool = True
    max_draws: PositiveInt = 4
    clip_low: Fraction = 0.2
    clip_high: NonNegativeFloat = 0.28
    token_level_loss: bool = True
    entropy_bonus: NonNegativeFloat = 0.0
    kl_coefficient: NonNegativeFloat = 0.0
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    split_gradients: bool = True
    evaluation_samples: NonNegativeInt = 64
    scratch_gb: NonNegativeFloat = 1.0
    overlong_tokens: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    mask_truncated: bool = False
    accept_new_reward: bool = False
    reward_seconds: PositiveFloat = 60.0
    solved_reward: float = 1.0
    mario: MarioSettings = MarioSettings()
    sglang: SglangSettings = SglangSettings()

    @model_validator(mode="after")
    def _lengths_fit(self) -> Self:
        if self.overlong_tokens > self.max_tokens:
            raise ValueError(f"overlong_tokens cannot exceed max_tokens, which is {self.max_tokens}")
        return self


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
    head_deviation: PositiveFloat = 0.1
    shape: BaseShape = BaseShape()
    mario: MarioSettings = MarioSettings()
