"""Dense Qwen4: Qwen3.5 with an indexer on its attention, and gated hyper-connections for its norms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from nibble.checkpoint.conventions import Conventions
from nibble.checkpoint.expert_factors import PROJECTIONS
from nibble.errors import Refusal
from nibble.model.architecture import Architecture, Experts
from nibble.model.block import Block
from nibble.model.config_keys import Config, require
from nibble.model.contexts.interface import Context
from nibble.model.families.qwen3_next import hybrid
from nibble.model.layers.attention import GroupedQueryAttention
from nibble.model.layers.connections import Copied, GatedConnection, LastConnection
from nibble.model.layers.delta_net import GatedDeltaNet
from nibble.model.layers.indexed import IndexedAttention
from nibble.model.layers.ngrams import Ngrams
from nibble.model.layers.residual import Stream
from nibble.model.loading.loader import Loader
from nibble.model.part import Part
from nibble.ops.copies.reference import add

DEFAULTS = {"hc_count": 4, "hc_lowrank": 320}
DEFAULTS |= {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
CONVENTIONS = Conventions(sglang_targets=("o_proj", *PROJECTIONS))


def architecture(config: Config) -> Architecture:
    if config.get("ple_layer_ids"):
        raise Refusal("config.json has ple_layer_ids, and dense Qwen4 has no n-gram tables")
    return connected({**DEFAULTS, "indexer_n_heads": 16, **config}, None)


def connected(
    config: Config, experts: Experts | None, ngrams: tuple[tuple[int, Ngrams], ...] = ()
) -> Architecture:
    require(config, indexer_kv_heads=1)
    if (gate := config.get("output_gate_type") or "silu") not in ("silu", "sigmoid"):
        raise Refusal(
            f"config.json has output_gate_type={gate!r:.40}, and only 'silu' and 'sigmoid' are supported"
        )
    if config["hc_count"] < 2:
        raise ValueError(f"its stream has {config['hc_count']} copies")
    # The release says `full_attention` where transformers says `indexed_attention`.
    named = [
        "full_attention" if kind == "indexed_attention" else kind for kind in config.get("layer_types") or ()
    ]
    changes = {"layer_types": named, "output_gate_type": "swish"}
    plain = hybrid({"partial_rotary_factor": 1.0, **config, **changes}, experts, by_head=False)
    assert isinstance(plain.attention, GroupedQueryAttention)
    sizes = (config[f"indexer_{key}"] for key in ("n_heads", "head_dim", "budget", "compress_ratio"))
    attention = IndexedAttention(plain.attention, *sizes)
    mixers = tuple(
        replace(mixer, sigmoid_gate=gate == "sigmoid") if isinstance(mixer, GatedDeltaNet) else attention
        for mixer in map(plain.mixer, range(plain.layers))
    )
    block = Connected(config["hc_lowrank"], ngrams)
    return replace(plain, block=block, attention=attention, mixers=mixers, copies=config["hc_count"])


@dataclass(frozen=True)
class Connected:
    rank: int
    ngrams: tuple[tuple[int, Ngrams], ...]
    """Each with its layer."""

    def parts(self, architecture: Architecture, layer: int) -> Mapping[str, Part]:
        _, mixer, _, mlp = Block.parts(architecture, layer).items()
        connection = GatedConnection(architecture.copies, self.rank)
        first = [("ple", part) for place, part in self.ngrams if place == layer]
        return dict(
            [*first, ("attn_hyper_connection", connection), mixer, ("mlp_hyper_connection", connection), mlp]
        )

    def ends(self, architecture: Architecture) -> tuple[Part, Part]:
        embedding, _ = Block.ends(architecture)
        return Copied(embedding, architecture.copies), LastConnection(architecture.copies, self.rank)

    def __call__(self, loader: Loader, layer: int) -> Block:
        return _Block(loader, layer)


class _Block(Block):
    def forward(self, stream: Stream, context: Context) -> Stream:
        *ngrams, before_mixer, mixer, before_mlp, mlp = self.built
        x_SCD, read_SD, shares_SC = before_mixer(
            ngrams[0](stream.x, context) if ngrams else stream.x, context
        )
        x_SCD, read_SD, shares_SC = before_mlp(x_SCD, context, mixer(read_SD, context), shares_SC)
        # The shares' gradient reads the MLP's result, so recomputing leaves nothing out.
        return Stream(add(x_SCD, mlp(read_SD, context), shares_SC))
