"""What vLLM 0.36 needs of an adapter and its base. Slow tests give both to its own loaders."""

from nibble.checkpoint.adapter import Adapter
from nibble.checkpoint.layouts import MODELOPT, MXFP4
from nibble.checkpoint.names import EMBED_TOKENS, TABLES, is_routed, layer_of, module_of
from nibble.checkpoint.reader import Checkpoint
from nibble.errors import Refusal

VERSION = "0.36.0"
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values of `--max-lora-rank`."""
MOST_TOKENS = 258_048
"""In the vocabulary of an adapted head. Given either table, it prepares both."""


def require_targets(adapter: Adapter, model: Checkpoint) -> None:
    """vLLM's routers and indexers are fused in ways of their own."""
    modules, family = adapter.factors.keys(), model.spelling.conventions
    name, is_alone = model.config.get("model_type"), not model.spelling.is_wrapped
    if others := sorted(m for m in modules - TABLES if "_proj" not in m or ".indexer." in m):
        raise Refusal(f"nibble cannot give vLLM a LoRA on {others[0]}; export with --merge")
    if keys := sorted(m for m in modules if m.endswith(".k_proj") and f"{m[:-6]}v_proj.weight" not in model):
        raise Refusal(f"{keys[0]} gives values too, which vLLM would leave unadapted; export with --merge")
    if family.vllm_experts == "only beside a tower" and is_alone and any(map(is_routed, modules)):
        raise Refusal(
            f"a LoRA on the experts of {name} is exported for vLLM only if the base has its vision tower; "
            "export with --merge"
        )
    if (tables := sorted(modules & TABLES)) and (
        not family.vllm_tables or model.shape(f"{EMBED_TOKENS}.weight")[0] > MOST_TOKENS
    ):
        raise Refusal(f"vLLM {VERSION} has no LoRA for {tables[0]} in this {name}; export with --merge")


def max_rank(adapter: Adapter) -> int:
    """Fused, an expert's gate and up are one update of twice the rank."""
    has_experts = any(a.ndim == 3 for a, _ in adapter.factors.values())
    rank = adapter.rank * (2 if has_experts and adapter.spelling.is_fused_in_vllm else 1)
    if rank > RANKS[-1]:
        raise Refusal(f"vLLM takes a LoRA rank of at most {RANKS[-1]}, not {rank}; export with --merge")
    return next(allowed for allowed in RANKS if allowed >= rank)


def obstacle(model: Checkpoint) -> str | None:
    if model.spelling.conventions.interleaved and model.declaration.method not in (None, MXFP4.name):
        return f"vLLM loads this family only in MXFP4 or bf16, and {model.folder} is neither; dequantize it"
    if not (names := misread(model)):
        return None
    return (
        f"vLLM takes layer {layer_of(names[0])} of {model.folder} for unquantized; "
        "`nibble quantize` makes a copy with the same weights and a mended config"
    )


def misread(model: Checkpoint) -> list[str]:
    """Packed weights that vLLM takes for unpacked, since a name on the list of those is a part of theirs."""
    stated = model.declaration
    if stated.method != MODELOPT.name:
        return []
    layers = tuple(entry for entry in stated.unpacked if entry[-1:].isdigit())
    names = {name: module_of(weight.name) for name, weight in model.weights.items() if weight.layout}
    return [name for name, module in names.items() if any(layer in module for layer in layers)]
