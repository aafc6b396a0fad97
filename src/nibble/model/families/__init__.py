"""One module for each `model_type`, named after it, whose `architecture` reads that family's config.json."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from nibble.errors import Refusal
from nibble.model.architecture import Architecture


def supported() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    family = config.get("model_type")
    if family not in supported():
        raise Refusal(f"the architecture {family!r} is not supported; these are: {', '.join(supported())}")
    try:
        return importlib.import_module(f"{__name__}.{family}").architecture(config)
    except KeyError as error:
        raise Refusal(f"config.json lacks {error}") from None
    except (TypeError, ValueError, IndexError) as error:
        raise Refusal(f"config.json does not describe a {family} model: {error}") from None


def require(config: Mapping[str, Any], **values: Any) -> None:
    """Refuses options that would change the arithmetic in ways that the model does not follow."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise Refusal(f"config.json has {key}={config[key]!r}, and only {value!r} is supported")
