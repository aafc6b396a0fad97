"""Factors as PEFT saved them, brought to one rank and one scale, with each projection's experts stacked."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from nibble.checkpoint.expert_factors import GATE_UP, Factors, parameters_of
from nibble.checkpoint.peft_config import PeftConfig
from nibble.errors import Refusal
from nibble.system.progress import notice


def follow_config(stored: Factors, config: PeftConfig) -> tuple[Factors, int, float]:
    """The same update as PEFT's, with its rank and alpha. Smaller ranks are padded with zeros."""
    found = list(_modules(stored, config))
    rank = max((config.rank(name) for _, name, _ in found), default=config.rank())
    alpha = config.alpha() if rank == config.rank() else config.alpha() * rank / config.rank()
    factors: Factors = {}
    for module, name, (a, b) in found:
        own = config.rank(name)
        if min(a.ndim, b.ndim) < 2 or not a.shape[-2] == b.shape[-1] == own:
            shapes = f"A {list(a.shape)} and B {list(b.shape)}"
            raise Refusal(
                f"{module} in {config.file.parent} has {shapes}, which are not factors of LoRA rank {own}"
            )
        if abs((scale := config.alpha(name) / own) - alpha / rank) > 1e-9 * abs(scale):
            if not alpha:
                raise Refusal(f"{config.file} has lora_alpha 0 beside an alpha_pattern")
            b = b.float() * (scale * rank / alpha)
        if own < rank:
            a, b = functional.pad(a, (0, 0, 0, rank - own)), functional.pad(b, (0, rank - own))
        factors[module] = a, b
    return factors, rank, alpha


def fused_parameters(modules: set[str], config: PeftConfig) -> dict[str, str]:
    """For each of PEFT's wrappers of stacked experts, the parameter that it adapts."""
    found = {}
    for module in modules:
        experts = module.removesuffix(GATE_UP)
        if not experts.endswith(".experts"):
            continue
        named = config.values.get("target_parameters")
        parameters = [
            parameter
            for parameter in (f"{experts}.{name}" for name in parameters_of(experts))
            if isinstance(named, list) and any(f".{parameter}".endswith(f".{name}") for name in named)
        ]
        if len(parameters) != len(modules & {experts, experts + GATE_UP}) or experts not in modules:
            raise Refusal(f"the fused experts {experts} do not agree with target_parameters in {config.file}")
        found[module] = parameters[-1] if module == experts else parameters[0]
    return found


def _modules(stored: Factors, config: PeftConfig) -> Iterator[tuple[str, str, tuple[Tensor, Tensor]]]:
    """Each under nibble's name and under the one that PEFT matches its patterns with."""
    fused, left_out = fused_parameters(set(stored), config), []
    for module, (a, b) in stored.items():
        if module in fused:
            yield from _split(fused[module], a, b, config)
        elif a.ndim == 3 and config.has_patterns:
            raise Refusal(f"{config.file} has a rank_pattern or alpha_pattern beside a key for each expert")
        elif a.ndim == 3 or config.selects(module):
            yield module, module, (a, b)
        else:
            left_out.append(module)
    if left_out:
        notice(f"Warning: {config.file} leaves out {len(left_out)} stored modules, such as {left_out[0]}.")


def _split(
    parameter: str, a: Tensor, b: Tensor, config: PeftConfig
) -> Iterator[tuple[str, str, tuple[Tensor, Tensor]]]:
    """From A [experts * rank, in] and B [out, rank * experts]. Gate and up share their A."""
    experts, _, kind = parameter.rpartition(".")
    projections, rank = (
        ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,),
        config.rank(parameter),
    )
    fits = a.ndim == b.ndim == 2 and a.numel() and b.numel() and len(a) == b.shape[1]
    if not fits or len(a) % rank or len(b) % len(projections):
        raise Refusal(
            f"the fused experts {parameter} in {config.file.parent} are not factors of LoRA rank {rank}"
        )
    a_ERI, b_EOR = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)
    for projection, part in zip(projections, b_EOR.chunk(len(projections), 1), strict=True):
        yield f"{experts}.{projection}", parameter, (a_ERI, part)
