"""One module for each `model_type`, named after it, whose `architecture` reads that family's config.json."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from nibble.errors import Refusal
from nibble.model.architecture import Architecture

MOST_LAYERS = 10_000


def supported() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    family = config.get("model_type")
    if family not in supported():
        raise Refusal(f"the architecture {family!r} is not supported; these are: {', '.join(supported())}")
    try:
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


def _check_numbers(part: Any) -> None:
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        kind = int if field.type == int | None and value is not None else field.type
        if dataclasses.is_dataclass(value):
            _check_numbers(value)
        elif kind in (int, float) and not (type(value) in (int, kind) and 0 <= value < 2**63):
            raise ValueError(f"it gives {value!r:.40} as {type(part).__name__}.{field.name}")
