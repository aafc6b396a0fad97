"""One module for each `model_type`, named after it, whose `architecture` reads that family's config.json.

Where its files, PEFT or a server depart from the usual, the module has `CONVENTIONS` too.
"""

import dataclasses
import difflib
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from nibble.checkpoint.conventions import Conventions
from nibble.errors import Refusal
from nibble.model.architecture import Architecture

MOST_LAYERS = 10_000
_UNSUPPORTED = {
    **dict.fromkeys(("llama4", "llama4_text"), Conventions(transposed="stacks")),
    **dict.fromkeys(("gpt2", "openai-gpt"), Conventions(transposed="layers")),
}
"""`inspect` and `quantize` take any model, and would misread these."""


def supported() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def text_model(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config itself, or that of the text model which it wraps together with a vision tower."""
    if not isinstance(inner := config.get("text_config"), Mapping):
        return config
    # Releases state the tie in either place, and transformers writes its default into the other.
    ties = [each["tie_word_embeddings"] for each in (config, inner) if "tie_word_embeddings" in each]
    stated = {key: config[key] for key in ("model_type", "dtype", "torch_dtype") if key in config}
    return {**stated, **inner, **({"tie_word_embeddings": any(ties)} if ties else {})}


def conventions(config: Mapping[str, Any]) -> Conventions:
    outer = config.get("model_type")
    if outer in supported():
        return getattr(importlib.import_module(f"{__name__}.{outer}"), "CONVENTIONS", Conventions())
    if (family := _family(text_model(config))) in supported():  # vLLM has the tables only of what it knows.
        return dataclasses.replace(conventions({"model_type": family}), vllm_tables=False)
    return _UNSUPPORTED.get(str(outer), Conventions())


def cut(config: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """The text model's config, with only its first layers."""
    text = text_model(config)
    by_layer = ("layer_types", "mlp_layer_types", "layers_block_type", "hybrid_override_pattern")
    lists = {key: text[key][:layers] for key in by_layer if text.get(key)}
    if numbers := text.get("ple_layer_ids"):  # They count from 1.
        lists["ple_layer_ids"] = [number for number in numbers if number <= layers]
    if shared := text.get("num_kv_shared_layers"):  # They are the last.
        lists["num_kv_shared_layers"] = max(shared + layers - text["num_hidden_layers"], 0)
    return {**text, **lists, "num_hidden_layers": layers}


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Of the text model, if the config wraps one."""
    wrapper, config = config.get("model_type"), text_model(config)
    if (family := _family(config)) not in supported():
        [nearest] = difflib.get_close_matches(str(family)[:100], supported(), n=1, cutoff=0)
        inside = f", the text model of {wrapper!r:.60}," if wrapper != family else ""
        raise Refusal(
            f"the architecture {family!r:.60}{inside} is not supported; these are: {', '.join(supported())}. "
            f"The nearest by name is {nearest}"
        )
    try:
        if "num_hidden_layers" not in config and config.get("layers_block_type"):
            config = {**config, "num_hidden_layers": len(config["layers_block_type"])}
        if not 0 < config["num_hidden_layers"] <= MOST_LAYERS:
            raise ValueError(f"num_hidden_layers must be from 1 to {MOST_LAYERS:,}")
        architecture = importlib.import_module(f"{__name__}.{family}").architecture(config)
        _check_numbers(architecture)
        for name, weight in architecture.weights.items():
            if not all(weight.shape):
                raise ValueError(f"{name} would have the shape {weight.shape}")
        return architecture
    except KeyError as error:
        raise Refusal(f"config.json lacks {error}") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise Refusal(f"config.json does not describe a {family} model: {error}") from None


def _family(text: Mapping[str, Any]) -> Any:
    bare = str(name := text.get("model_type")).removesuffix("_text")
    return bare if name not in supported() and bare in supported() else name


def _check_numbers(part: Any) -> None:
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        kind = int if field.type == int | None and value is not None else field.type
        if field.name == "mixers":
            for mixer in set(value):
                _check_numbers(mixer)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            _check_numbers(value)
        elif kind in (int, float) and not (type(value) in (int, kind) and 0 <= value < 2**63):
            raise ValueError(f"it gives {value!r:.40} as {type(part).__name__}.{field.name}")
