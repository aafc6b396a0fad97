"""Nemotron-H and Nemotron 3: each layer is one part, which is Mamba-2, attention, an MLP or experts.

Attention has no rotation, whatever `rope_theta` says, and no MLP has a gate.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from nibble.checkpoint.conventions import Conventions
from nibble.errors import Refusal
from nibble.model.architecture import Architecture
from nibble.model.block import Block
from nibble.model.config_keys import Config, by_layer, decoder, require, sigmoid_experts
from nibble.model.contexts.interface import Context
from nibble.model.layers.attention import GroupedQueryAttention
from nibble.model.layers.mamba import Mamba
from nibble.model.layers.mlp import DenseMlp, Mixture
from nibble.model.layers.residual import RmsNorm, Stream
from nibble.model.loading.loader import Loader
from nibble.model.part import Mixer, Part, Weight
from nibble.ops.cost import Cost, Load

LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
CONVENTIONS = Conventions(sglang_targets=("q_proj", "k_proj", "v_proj", "o_proj"))
"""SGLang takes MLPs with no gate under other names."""


def architecture(config: Config) -> Architecture:
    config = {**config, **{key: config[older] for older, key in OLDER_KEYS.items() if older in config}}
    require(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", use_bias=False, mamba_proj_bias=False)
    require(config, attention_bias=False, sliding_window=None, residual_in_fp32=False, hidden_dropout=0.0)
    require(config, block_configs=None)
    named = config.get("layers_block_type") or config.get("layer_types")
    if not named:
        pattern = config["hybrid_override_pattern"]
        if unknown := set(pattern) - LETTERS.keys():
            raise Refusal(
                f"config.json has {min(unknown)!r} in hybrid_override_pattern; only {[*LETTERS]} can be"
            )
        named = [LETTERS[letter] for letter in pattern]
    if len(named) != config["num_hidden_layers"]:  # transformers would go by the list.
        raise ValueError(
            f"it names {len(named)} layers, and num_hidden_layers is {config['num_hidden_layers']}"
        )
    config = {**config, "layer_types": named, "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5)}
    heads, size = (
        config["num_attention_heads"],
        config.get("head_dim") or config.get("attention_head_dim", 128),
    )
    kv_heads = config.get("num_key_value_heads") or heads
    attention = GroupedQueryAttention(heads, kv_heads, size, rotary=None, scale=size**-0.5, norms=False)
    mamba, experts = _mamba(config), None
    kinds = {"mamba": mamba, "linear_attention": mamba, "attention": attention, "full_attention": attention}
    mixers = by_layer(config, {**kinds, "moe": NoMixer(), "mlp": NoMixer()})
    if sparse := frozenset(layer for layer, kind in enumerate(named) if kind == "moe"):
        require(config, n_shared_experts=1)
        experts = sigmoid_experts({"n_shared_experts": 1, "routed_scaling_factor": 1.0, **config}, sparse)
        experts = replace(experts, module="mixer", shared_width=config["moe_shared_expert_intermediate_size"])
    return decoder(
        config, attention, experts, mixers=mixers, block=OnePart(config.get("moe_latent_size") or 0)
    )


def _mamba(config: Config) -> Mamba:
    # JSON has no infinity, so transformers writes it as an object.
    least, most = (
        float(limit["__float__"] if isinstance(limit, Mapping) else limit)
        for limit in config.get("time_step_limit") or (0, math.inf)
    )
    if not least <= most:
        raise ValueError(f"time_step_limit goes from {least} to {most}")
    most = most if most < 1e30 else math.inf  # As releases spell it, in numbers that fp32 may not hold.
    return Mamba(
        heads=config["mamba_num_heads"],
        groups=config["n_groups"],
        key_size=config["ssm_state_size"],
        value_size=config["mamba_head_dim"],
        taps=config["conv_kernel"],
        has_bias=bool(config.get("use_conv_bias", True)),
        steps=(least, most) if least > 0 or most < math.inf else None,
    )


@dataclass(frozen=True)
class NoMixer(Mixer):
    """Marks a layer whose one part is an MLP."""

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield from ()

    def build(self, loader: Any, prefix: str, layer: int) -> nn.Module:
        return nn.Identity()

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        return Cost()


@dataclass(frozen=True)
class OnePart:
    latent: int
    """See `Mixture.latent`."""

    ends = staticmethod(Block.ends)

    def parts(self, architecture: Architecture, layer: int) -> Mapping[str, Part]:
        part: Part = architecture.mixer(layer)
        if architecture.experts and architecture.is_sparse(layer):
            part = Mixture(architecture.experts, gated=False, latent=self.latent)
        elif isinstance(part, NoMixer):
            part = DenseMlp(architecture.mlp_width, gated=False)
        return {"norm": RmsNorm(architecture.norm_epsilon), "mixer": part}

    def __call__(self, loader: Loader, layer: int) -> Block:
        return _Block(loader, layer)


class _Block(Block):
    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        self.options = {"is_last": True} if isinstance(loader.architecture.mixer(layer), NoMixer) else {}

    def forward(self, stream: Stream, context: Context) -> Stream:
        norm, part = self.built
        stream, normed_SD = norm.after(stream, context)
        return stream.plus(part(normed_SD, context, **self.options))
