"""How a checkpoint spells its text model's names, where that differs from the one way that nibble does.

Within nibble the text model is `model` and `lm_head`, and an expert has a gate, an up and a down projection.
Files keep their own spelling, and an adapter takes that of its base, which is the one that servers expect.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from nibble.checkpoint.conventions import Conventions

BACKBONE = "backbone"
"""The trunk of Mamba's descendants, which has other names for the embedding and the last norm too."""
TRUNKS = ("model", "model.language_model", "language_model.model", "model.text_model", BACKBONE)
_TRUNK = re.compile(
    rf"({'|'.join(map(re.escape, TRUNKS))})\.(?=(?:layers|embed_tokens|embeddings$|norm)(?:\.|$))"
)
_WRAPPED_HEAD = "language_model.lm_head"
_IN_BACKBONE = {"model.embeddings": "model.embed_tokens", "model.norm_f": "model.norm"}
_NUMBERED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_NUMBERED_EXPERT = re.compile(r"\.block_sparse_moe\.experts\.(?:\d+\.)?(w[123])(?=\.|$)")
_NAMED_EXPERT = re.compile(r"\.mlp\.experts\.(\d+\.)?(gate_proj|up_proj|down_proj)(?=\.|$)")
_USUAL = Conventions()


@dataclass(frozen=True)
class Spelling:
    trunk: str = "model"
    """What stands before `layers`. It is longer beside a vision tower."""
    numbered: bool = False
    """As in Mixtral: the mixture is `block_sparse_moe`, and an expert has `w1`, `w3` and `w2`."""
    conventions: Conventions = _USUAL

    @staticmethod
    def of(names: Collection[str], conventions: Conventions = _USUAL) -> "Spelling":
        """Of several trunks, the shortest is the text model."""
        trunks = {match[1] for name in names if (match := _TRUNK.match(name))}
        return Spelling(
            min(
                sorted(trunks), key=len, default="language_model.model" if _WRAPPED_HEAD in names else "model"
            ),
            any(map(_NUMBERED_EXPERT.search, names)),
            conventions,
        )

    @property
    def is_wrapped(self) -> bool:
        return self.trunk not in ("model", BACKBONE)

    @property
    def is_fused_in_vllm(self) -> bool:
        form = self.conventions.vllm_experts
        return form == "fused" or (form != "apart" and self.is_wrapped)

    def own(self, stored: str) -> str:
        """nibble's name for a tensor or a module."""
        name = self.conventions.own(stored)
        if self.trunk == BACKBONE and name.startswith(f"{BACKBONE}."):
            module = (name := "model" + name.removeprefix(BACKBONE)).removesuffix(".weight")
            name = _IN_BACKBONE.get(module, module) + name.removeprefix(module)
        elif name == "model.embeddings":  # As PEFT saves the backbone's, which transformers has renamed.
            name = _IN_BACKBONE[name]
        elif self.is_wrapped:
            if name.startswith(f"{self.trunk}."):
                name = "model" + name.removeprefix(self.trunk)
            elif name.startswith(_WRAPPED_HEAD):
                name = name.removeprefix("language_model.")
        if self.numbered:
            name = _NUMBERED_EXPERT.sub(lambda found: found[0][:-2] + _NUMBERED[found[1]], name)
            name = name.replace(".block_sparse_moe.", ".mlp.")
        return name

    def stored(self, module: str) -> str:
        """The inverse of `own`, for the modules that can have a LoRA."""
        return self.conventions.stored(self.in_adapter(module))

    def in_adapter(self, module: str) -> str:
        if self.trunk == BACKBONE and module == "model.embed_tokens":
            return f"{BACKBONE}.embeddings"
        if module.startswith(("model.layers.", "model.embed_tokens")):
            module = self.trunk + module.removeprefix("model")
        elif module == "lm_head" and self.trunk == "language_model.model":
            return _WRAPPED_HEAD
        if self.numbered:
            numbers = {name: number for number, name in _NUMBERED.items()}
            return _NAMED_EXPERT.sub(
                lambda found: f".block_sparse_moe.experts.{found[1] or ''}{numbers[found[2]]}", module
            )
        return module
