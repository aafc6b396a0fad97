"""How a model is held and adapted. What the model *is* comes from its config.json."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from nibble.settings import Settings

ALL_LINEAR = "all-linear"
ON_EXPERTS = {"rank": 8, "experts": "shared-outer"}
"""The defaults of a LoRA on routed experts. See docs/measurements.md#the-default-lora."""


class LoraSettings(Settings):
    rank: PositiveInt = 64
    """Of each pair of factors. Unset, a LoRA on routed experts takes 8. With `--adapter`, the adapter decides
    this, `alpha`, `targets` and `experts`."""
    alpha: PositiveFloat = 64.0
    """The update is scaled by this over the rank."""
    rslora: bool = False
    """Scale the update by `alpha` over the root of the rank, as rsLoRA does. The adapter is saved with the
    plain alpha that gives the same scale."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the LoRA's inputs that training drops. Above 0, a GPU trains its MLPs without their
    fused kernels. RL refuses it."""
    targets: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """The projections to adapt, in dense MLPs, experts or attention, and `lm_head` and `embed_tokens`. See
    docs/reference/families.md#lora-targets. `all-linear` is all of these but those two, and has no routers
    and no indexer."""
    experts: Literal["each", "shared-outer", "none"] = "each"
    """`each` gives each routed expert a pair of factors. With `shared-outer`, a layer's experts share the
    factor on the hidden side, and unset, a model with experts takes that. `none` leaves them alone."""
    dtype: Literal["bf16", "fp32"] = "bf16"
    """What the factors are rounded to, at each use and when saved."""

    @property
    def plain_alpha(self) -> float:
        """The one that makes the scale alpha / rank."""
        return self.alpha * math.sqrt(self.rank) if self.rslora else self.alpha

    @model_validator(mode="before")
    @classmethod
    def _name_pefts_config(cls, value: Any) -> Any:
        if hasattr(value, "peft_type"):
            raise ValueError(
                "takes a dict, not PEFT's config; give its r, lora_alpha and target_modules as "
                "lora={'rank': ..., 'alpha': ..., 'targets': [...]}"
            )
        return value

    @field_validator("targets", mode="before")
    @classmethod
    def _take_all_linear_alone(cls, value: Any) -> Any:
        return (value,) if value == ALL_LINEAR else value


class ParallelSettings(Settings):
    tp: PositiveInt = 1
    """Tensor parallelism. Above 1, sequence parallelism is on too. It must divide the number of ranks."""
    ep: PositiveInt = 1
    """Expert parallelism. `ep` times `etp` must divide the number of ranks."""
    etp: PositiveInt = 1
    """Tensor parallelism within an expert."""
    pp: PositiveInt = 1
    """Pipeline parallelism: the layers are divided into this many stages. `tp`, `ep` and `etp` then divide
    the ranks of one stage."""

    @property
    def ranks(self) -> int:
        """The fewest that hold the model. More of them are copies, and need as much each."""
        return self.pp * math.lcm(self.tp, self.ep * self.etp)


class ModelSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if there is a GPU, and otherwise `cpu`."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the activations. `auto` is `bf16` on a GPU and `fp32` on a CPU. A recent CPU is faster with
    `bf16`."""
    backend: Literal["auto", "torch", "triton", "te"] = "auto"
    """What multiplies by a quantized weight. See docs/reference/kernels.md#back-ends."""
    layouts: Literal[1, 2] = 1
    """Copies of each quantized weight. `1` serves both passes, and `2` is the baseline for memory."""
    recompute: bool | None = None
    """Activation checkpointing: keep only each layer's input for backward, and compute the rest again. Unset,
    `recomputed_layers` decides."""
    recomputed_layers: NonNegativeInt | None = None
    """How many of the first layers, of each pipeline stage, are recomputed where `recompute` is unset. If
    this is unset too, the memory plan chooses for each micro-batch."""
    offload: bool | None = None
    """Keep all routed experts in host memory, or none. Unset, `offloaded_layers` decides. A CPU, and a GPU
    that shares the host's memory, have nowhere to offload to. See docs/guide/offload.md."""
    offloaded_layers: NonNegativeInt | None = None
    """How many layers keep their experts in host memory, where `offload` is unset. If this is unset too, it
    is as few as let the run fit."""
    offload_lora: bool | None = None
    """Keep the offloaded experts' LoRA in host memory too, with its gradients and its optimizer. Unset, that
    is done only if it would not fit."""
    fused: bool = True
    """On a GPU, train with fused kernels. See
    docs/reference/kernels.md#the-fused-training-step."""
    deterministic: bool | None = None
    """Unless it is false, a GPU trains with deterministic algorithms, so that a run repeats and resumes bit
    for bit. That also takes waiting for a slow environment, which a CPU does unless it is false, and a GPU
    only if it is true. See docs/guide/environments.md#repeating-a-run."""
    parallel: ParallelSettings = ParallelSettings()
    """How the model is divided among ranks. Ranks left over are data-parallel."""

    @model_validator(mode="after")
    def _require_recompute_to_offload(self) -> Self:
        if self.recompute is False and self.offloaded([0]):
            raise ValueError("offloading recomputes every layer, so leave recompute unset")
        return self

    def offloaded(self, sparse: Sequence[int]) -> list[int]:
        """Spread evenly, so that the layers between them hide their copies."""
        count = (
            min(self.offloaded_layers or 0, len(sparse))
            if self.offload is None
            else self.offload * len(sparse)
        )
        return [sparse[(number + 1) * len(sparse) // count - 1] for number in range(count)]

    def recomputes(self, layer: int) -> bool:
        """The first layers, since backward comes to them when the later ones' activations have gone."""
        if self.offloaded_layers if self.offload is None else self.offload:
            return True
        return layer < (self.recomputed_layers or 0) if self.recompute is None else self.recompute
