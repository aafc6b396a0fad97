"""transformers' `AutoTokenizer`, without the seconds that it spends on imports that no tokenizer needs.

In 5.17 it imports `GenerationMixin`, and with that torch's compiler and scikit-learn, for one function that
serves models with remote code. Here that function imports it when it is called, as it does by 5.27.
"""

import importlib
import sys
from typing import Any

_FACTORY, _MIXIN, _USER = (
    "transformers.models.auto.auto_factory",
    "GenerationMixin",
    "add_generation_mixin_to_remote_model",
)


def _import_factory() -> None:
    generation = importlib.import_module("transformers.generation")  # It loads each name at its first use.
    if _FACTORY in sys.modules or _MIXIN in vars(generation):
        return
    vars(generation)[_MIXIN] = object
    try:
        factory = vars(importlib.import_module(_FACTORY))
    finally:
        del vars(generation)[_MIXIN]
    if _MIXIN in factory:
        user = factory[_USER]

        def with_the_real_one(model_class: Any) -> Any:
            factory[_MIXIN] = getattr(generation, _MIXIN)
            return user(model_class)

        factory[_USER] = with_the_real_one


_import_factory()
AutoTokenizer: Any = importlib.import_module("transformers").AutoTokenizer
