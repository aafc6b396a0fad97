"""Each field of PEFT's `LoraConfig`: followed, of no effect on the answers, or refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.checkpoint.names import layer_of
from nibble.errors import Refusal

FOLLOWED = {
    *("peft_type", "task_type", "base_model_name_or_path", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "ensure_weight_tying"),
}
WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config", "layers_pattern"),
    *("lora_dropout", "eva_config"),  # For training only.
    *("megatron_core", "qalora_group_size"),  # For options that are refused.
    "bias",  # Any tensor that it adds is refused by its name.
}
REFUSED = {
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens"),
    *("modules_to_save", "trainable_token_indices", "layer_replication", "megatron_config"),
    *("velora_config", "monteclora_config", "arrow_config", "kasa_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
CHANGE_THE_BASE = {
    **{"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA"},
    **{"astra": "Astra", "loftq": "LoftQ", "lora_ga": "LoRA-GA"},
}
BESIDE_TEXT_MODEL = r"(?!.*\b(language|text)_model\.).*"
"""As `exclude_modules`, it keeps PEFT out of a vision tower. If the text model was loaded by itself, under
other names, PEFT then stops. Otherwise it would find no key, and go on with an adapter of zeros."""
BESIDE_TEXT_MODEL_AND_HEAD = rf"(?!lm_head$){BESIDE_TEXT_MODEL}"
COMPRESSORS = r".*\.compressor\..*"
"""Likewise for what pools keys. transformers calls its matrices `gate_proj`, `kv_proj` and `q_b_proj` too."""


@dataclass(frozen=True)
class PeftConfig:
    values: Mapping[str, Any]
    file: Path

    def __post_init__(self) -> None:
        get = self.values.get
        if get("peft_type") != "LORA":
            raise Refusal(f"{self.file} has peft_type {get('peft_type')}; nibble reads LORA")
        if get("task_type") not in (None, "CAUSAL_LM"):
            raise Refusal(f"{self.file} has task_type {get('task_type')!r:.40}; nibble reads CAUSAL_LM")
        start = str(get("init_lora_weights", True)).lower()
        if method := CHANGE_THE_BASE.get(start.partition("_niter_")[0]):
            raise Refusal(
                f"{self.file} has init_lora_weights={start}: {method} changes the base's weights, so this "
                "adapter fits only the changed base. Have PEFT merge it, or save it again as a plain LoRA "
                "with path_initial_model_for_weight_conversion"
            )
        if start not in KEEP_THE_BASE:
            raise Refusal(f"{self.file} has init_lora_weights={start:.40}, which nibble does not know")
        for name, value in self.values.items():
            if value and name not in FOLLOWED | WITHOUT_EFFECT:
                cause = (
                    "nibble reads plain LoRA" if name in REFUSED else "nibble does not know what that does"
                )
                raise Refusal(f"{self.file} sets {name!r:.60}; {cause}")
        for name in ("rank_pattern", "alpha_pattern"):
            if not isinstance(get(name) or {}, dict):
                raise Refusal(f"{self.file} needs an object as {name}")
        ranks = [get("r"), *(get("rank_pattern") or {}).values()]
        alphas = [get("lora_alpha"), *(get("alpha_pattern") or {}).values()]
        if not all(isinstance(rank, int) and 0 < rank < 2**31 for rank in ranks) or not all(
            isinstance(alpha, int | float) and abs(alpha) < 2**63 for alpha in alphas
        ):
            raise Refusal(f"{self.file} needs a positive whole r and a number lora_alpha")

    @property
    def has_patterns(self) -> bool:
        return bool(self.values.get("rank_pattern") or self.values.get("alpha_pattern"))

    @property
    def is_selective(self) -> bool:
        """Whether it may adapt a projection in some places and not in others."""
        get = self.values.get
        names = get("target_modules")
        return (
            get("layers_to_transform") not in (None, [])
            or (get("exclude_modules") or None)
            not in (None, BESIDE_TEXT_MODEL, BESIDE_TEXT_MODEL_AND_HEAD, COMPRESSORS)
            or bool(get("target_parameters"))
            or not isinstance(names, list)
            or any("." in str(name) for name in names)
        )

    def rank(self, module: str = "") -> int:
        return self._for_module("rank_pattern", module, self.values["r"])

    def alpha(self, module: str = "") -> float:
        """The one that makes the module's scale alpha / rank."""
        alpha = self._for_module("alpha_pattern", module, self.values["lora_alpha"])
        return alpha * math.sqrt(self.rank(module)) if self.values.get("use_rslora") else float(alpha)

    def selects(self, module: str) -> bool:
        """Whether PEFT would adapt this linear layer, and so load its factors."""
        get = self.values.get
        if self._names(get("target_parameters"), f"{module}.weight"):
            return True
        if get("ensure_weight_tying") and module.endswith("lm_head"):  # It has the embedding's, transposed.
            return True
        targets, layers = get("target_modules"), get("layers_to_transform")
        if self._names(get("exclude_modules"), module):
            return False
        if targets == "all-linear" or not (targets or get("target_parameters")):
            return True
        by_layer = layers not in (None, []) and isinstance(targets, list) and module not in targets
        in_layers = not by_layer or layer_of(module) in (layers if isinstance(layers, list) else [layers])
        return in_layers and self._names(targets, module)

    def _names(self, names: Any, module: str) -> bool:
        if isinstance(names, str):
            return self._matches(names, module)
        return isinstance(names, list) and any(f".{module}".endswith(f".{name}") for name in names)

    def _for_module(self, field: str, module: str, default: Any) -> Any:
        patterns = (self.values.get(field) or {}).items() if module else ()
        return next((value for key, value in patterns if self._matches(rf"(.*\.)?({key})", module)), default)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except (re.error, RecursionError, OverflowError):
            raise Refusal(f"{self.file} has {pattern!r:.60}, which is no regular expression") from None
