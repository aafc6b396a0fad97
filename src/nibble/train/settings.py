"""The settings of `nibble sft`, `dpo`, `distill` and `rl`."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from nibble.data.settings import RowSettings
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.settings import MinP, Stop, TopK, TopP
from nibble.sampling.sglang.settings import SglangSettings
from nibble.tasks.settings import TaskSettings
from nibble.train.tracker_settings import TrackerSettings

SAMPLES_A_STEP = 256

Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=2**24)]
"""Of things in one step. Without a limit, a slip would hang until memory ran out."""


class TrainSettings(RowSettings, TrackerSettings):
    steps: PositiveInt = 100
    """The step to train up to. With neither this nor `epochs`, all but RL make one pass over the data."""
    epochs: Annotated[float, Field(gt=0, le=2**24)] | None = None
    """Passes over the rows that are trained on, in place of `steps`. It may be a fraction. A step takes
    `batch_size` chats or `groups` prompts, and those that dynamic sampling adds are not counted. If `steps`
    is set too, the run ends with the first to run out."""
    seed: NonNegativeInt = 0
    """Decides every random choice."""
    lr: PositiveFloat = 2e-4
    """AdamW's learning rate."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates for its two moments."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    clip_grad: PositiveFloat = 1.0
    """The largest gradient norm."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises in a line over this many steps."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of `steps` over which it rises, rounded up, in place of `warmup_steps`."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the rate falls to zero at `steps`, if at all. A cosine starts after the warm-up."""
    micro_batch_tokens: Count = 4096
    """Gradients accumulate over micro-batches of about this size. A sequence is never split. Unset, a model
    with experts takes twice as many on a GPU that has room for them, and any model fewer where need be."""
    save_seconds: NonNegativeFloat = 300
    """The time between saves. At 0, each step is on disk before the next begins."""
    keep_every: PositiveInt | None = None
    """Keep the adapter of every Nth step, in `adapters/step-N`."""
    evaluate_every: PositiveInt = 20
    """Steps between evaluations of what is held out."""
    push_to_hub: str | None = None
    """A repository of the Hugging Face Hub, as `user/name`. When the run ends, its last adapter goes there,
    as PEFT loads it and with a model card. The token is `HF_TOKEN`, or that of `hf auth login`."""
    hub_private_repo: bool = True
    """Whether that repository is private, if it has to be made."""
    model: ModelSettings = ModelSettings()
    """How the model is held."""
    lora: LoraSettings = LoraSettings()
    """What is adapted."""

    @field_validator("push_to_hub", mode="before")
    @classmethod
    def _names_a_repository(cls, value: Any) -> Any:
        if value is None or value is False:
            return None
        if not (isinstance(value, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", value, re.ASCII)):
            raise ValueError(f"takes the repository's name, as in push_to_hub=user/name, not {value!r:.60}")
        return value

    @model_validator(mode="after")
    def _warms_up_once(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("both warmup_steps and warmup_ratio are given; set one")
        return self

    def lasting(self, rows: int, rows_a_step: int) -> Self:
        """With `epochs` turned into `steps`. If both were given, the run ends with the first to run out."""
        if self.epochs is None:
            return self
        steps = math.ceil(round(self.epochs * rows, 6) / rows_a_step) or 1  # 0.07 * 100 is not 7.
        return self.model_copy(
            update={"steps": min(steps, self.steps) if "steps" in self.model_fields_set else steps}
        )

    def rate(self, step: int) -> float:
        warmup = self.warmup_steps or math.ceil(round(self.warmup_ratio * self.steps, 6))
        warm = min(step / max(warmup, 1), 1.0)
        if self.decay == "cosine" and step > warmup:
            done = (step - 1 - warmup) / (self.steps - warmup)
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        return self.lr * min(warm, 1 - (step - 1) / self.steps if self.decay == "linear" else 1.0)


class BatchSettings(TrainSettings):
    batch_size: Count = 16
    """The rows in a step: chats, pairs or prompts. Unset, no chat or pair comes twice in one."""

    def for_rows(self, rows: int, are_sampled: bool = False) -> Self:
        """One pass, in which no step repeats a row, unless the run's length or `batch_size` was set.

        Prompts whose answers `are_sampled` do repeat, since each time gives another.
        """
        chosen: dict[str, Any] = {} if self.model_fields_set & {"steps", "epochs"} else {"epochs": 1.0}
        if rows < self.batch_size and not (are_sampled or "batch_size" in self.model_fields_set):
            chosen["batch_size"] = rows
        settings = self.model_copy(update=chosen)
        return settings.lasting(rows, settings.batch_size)


class SftSettings(BatchSettings):
    pass


class DpoSettings(BatchSettings):
    lr: PositiveFloat = 1e-5
    beta: PositiveFloat = 0.1
    """The scale of the implicit reward. A higher one keeps the model nearer to where it began."""
    loss_type: Literal["sigmoid", "ipo", "sigmoid_norm"] = "sigmoid"
    """`sigmoid` is DPO's own. `sigmoid_norm` divides each answer's log-ratio by its length, and so does
    `ipo`, whose loss is a square."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of SFT's loss on the chosen answers, which is added."""


class DistillSettings(BatchSettings):
    lr: PositiveFloat = 1e-4
    on_policy: bool | None = None
    """The student samples an answer to each prompt. If false, the data's own answers are scored. Unset, the
    first row decides: see docs/guide/distill.md#the-data."""
    loss_type: Literal["forward_kl", "reverse_kl", "token"] | None = None
    """`forward_kl` and `reverse_kl` are over the whole vocabulary. `token` needs only the teacher's
    log-probability of each token. Unset, it is `token` with a server, `reverse_kl` on the student's samples,
    and `forward_kl` on the data's answers."""
    samples: Count = 1
    """The student's answers to each prompt."""
    max_tokens: PositiveInt = 256
    """The most in one of them."""
    temperature: PositiveFloat = 1.0
    """Of sampling. Both models are scored at 1."""
    teacher_model: Annotated[str, Field(min_length=1)] | None = None
    """Its name on the teacher's server. Unset, it is the only one that the server lists."""
    scratch_gb: NonNegativeFloat = 1.0
    """On a CPU, hold up to this much of the weights dequantized while sampling. 0 holds none."""
    engine: EngineSettings = EngineSettings()
    """The embedded sampler."""


class RlSettings(TrainSettings, TaskSettings):
    """The defaults are DAPO. GRPO is dynamic_sampling=false, clip_high=0.2 and token_level_loss=false."""

    lr: PositiveFloat = 1e-4
    group_size: Annotated[int, Field(ge=2, le=2**24)] = 16
    """Samples to a prompt."""
    groups: Count = 1
    """Prompts to a step. Unset, a run with `--data` takes enough for 256 samples, or all that it has."""
    updates: Count = 1
    """Optimizer steps on each batch. With one, clipping never acts."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of the policy that is trained."""
    top_k: TopK = 0
    """Sample among this many likeliest tokens. 0 is all."""
    top_p: TopP = 1.0
    """Sample among the fewest likeliest tokens whose probabilities add up to this."""
    min_p: MinP = 0.0
    """Sample among the tokens that have at least this share of the likeliest one's probability. It is refused
    with SGLang."""
    stop: Stop = ()
    """A string, or a list of them. A sample ends as soon as its text holds one, or at a special token that
    one spells whole."""
    max_tokens: PositiveInt = 256
    """The most in one answer or turn. An environment gets a turn that reaches it as it is."""
    max_turns: PositiveInt = 100
    """An episode that outgrows this is cut. It keeps the reward that it has."""
    discount: Annotated[float, Field(ge=0, le=1)] | None = None
    """Unset, all of an episode's tokens get its advantage in the group. Set, each turn is judged by its own
    reward and the discounted ones after it, against all turns of the group. What reward functions add belongs
    to the last turn."""
    dynamic_sampling: bool = True
    """Replace groups whose rewards are all equal."""
    max_draws: PositiveInt = 4
    """The most rounds of dynamic sampling in a step."""
    clip_low: Fraction = 0.2
    """The ratio is clipped from below at 1 less this."""
    clip_high: NonNegativeFloat = 0.28
    """The ratio is clipped from above at 1 plus this."""
    token_level_loss: bool = True
    """Weigh all tokens alike, rather than all samples."""
    fixed_length_loss: bool = False
    """Divide the loss as if every sample had `max_tokens` tokens, as Dr. GRPO does."""
    scale_advantages: bool = True
    """Divide a group's advantages by the deviation of its rewards."""
    ratio: Literal["token", "sequence"] = "token"
    """Take the ratio of new to old probability for each `token`, or as GSPO does, for the whole
    `sequence`."""
    surrogate: Literal["ppo", "cispo"] = "ppo"
    """`ppo` drops the gradient of a clipped token. `cispo` keeps it, and caps its weight."""
    loss: Annotated[str, Field(min_length=1)] | None = None
    """`FILE.py:NAME` of a function that takes the surrogate's place. See
    docs/reference/training.md#a-loss-of-your-own."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The weight of the tokens' entropy in the objective."""
    kl_coefficient: NonNegativeFloat = 0.0
    """The weight of a KL term, which pulls towards the adapter that the run started from."""
    max_lag: Annotated[int, Field(ge=0, le=1)] = 0
    """At 1, a step's first round is made during the update before it. See
    docs/reference/sglang.md#sampling-while-training."""
    max_step_kl: PositiveFloat | None = 1.0
    """The most nats by which a step may move a sample, or 64 tokens of a longer one, on average. `null` sets
    no bound. See docs/reference/training.md#bounding-a-step."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The cap of truncated importance sampling, for the gap between sampler and trainer."""
    split_gradients: bool = True
    """Log each term's gradient norm. With a bonus or KL, each term then costs a backward pass and a copy of
    the gradient."""
    evaluation_samples: Annotated[int, Field(ge=0, le=2**24)] = 64
    """Sampled before and after the run, when no prompt is held out. It is rounded up to whole groups, except
    for episodes. Held-out prompts are answered greedily, once each."""
    scratch_gb: NonNegativeFloat = 1.0
    """On a CPU, hold up to this much of the weights dequantized while sampling. 0 holds none."""
    speculative: bool = False
    """On a CPU, draft each sample from earlier steps' and check it in a few passes. See
    docs/reference/sampling.md#speculative-decoding."""
    overlong_tokens: NonNegativeInt = 0
    """DAPO's soft punishment rises over this many tokens before `max_tokens`."""
    overlong_penalty: NonNegativeFloat = 1.0
    """What that punishment rises to."""
    mask_truncated: bool = False
    """Leave samples and episodes that were cut off out of the loss."""
    accept_new_reward: bool = False
    """Resume although the reward's code has changed."""
    engine: EngineSettings = EngineSettings()
    """The embedded sampler."""
    sglang: SglangSettings = SglangSettings()
    """The sampler under `--sampler`."""

    @model_validator(mode="after")
    def _lengths_fit(self) -> Self:
        if self.overlong_tokens > self.max_tokens:
            raise ValueError(f"overlong_tokens cannot exceed max_tokens, which is {self.max_tokens}")
        return self

    def filling_steps(self, prompts: int) -> Self:
        """With the `groups` that suit a file of so many prompts, unless that was set."""
        if "groups" in self.model_fields_set:
            return self
        return self.model_copy(update={"groups": min(-(-SAMPLES_A_STEP // self.group_size), prompts)})

    @property
    def extra_terms(self) -> int:
        """How many terms the loss has beside the policy's. They act even where no token has an advantage."""
        return bool(self.entropy_bonus) + bool(self.kl_coefficient)
