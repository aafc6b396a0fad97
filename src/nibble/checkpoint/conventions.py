"""What a family's own file declares of its checkpoints, and of how PEFT and servers treat them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Conventions:
    own: Callable[[str], str] = str
    """From a stored name to nibble's, beyond what `Spelling` tells from the names themselves."""
    stored: Callable[[str], str] = str
    """The inverse, for the modules that can have a LoRA. Adapters keep transformers' names, as PEFT needs."""
    stacks: tuple[str, str] | None = None
    """transformers' stacks of gate with up and of down, where it does not load experts one by one."""
    interleaved: bool = False
    """Whether experts lie as `interleaved.py` has them. Shapes cannot show it, since sizes may be equal."""
    transposed: Literal["stacks", "layers"] | None = None
    """What is stored as [in, out] in a way that nibble does not read."""
    fused: bool = False
    """Whether PEFT reaches the experts only as stacks, although their name does not say so."""
    peft_excludes: str | None = None
    vllm_experts: Literal["apart", "fused", "fused beside a tower", "only beside a tower"] = "apart"
    vllm_tables: bool = False
    """Whether vLLM can adapt the embedding and the head."""
    sglang_targets: tuple[str, ...] | None = None
    """All that SGLang can adapt, if that is less than in most families."""
    sglang_packed_experts: bool = True
    """Whether it applies a LoRA to experts that ModelOpt has quantized."""
    sglang_config: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json that it needs. A release has them, but transformers does not write them."""


def conventions_of(config: Mapping[str, Any]) -> Conventions:
    from nibble.model import families  # The one import that points up. The contracts name it.

    return families.conventions(config)
