"""What rounding did to the weights of a converted model, and to an update that was merged into them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from nibble.checkpoint.names import layer_of, module_of

FORMAT_VERSION = 1


class Rounding(NamedTuple):
    """Sums over values, where `error` is what was written less what should have been."""

    exact_squared: float = 0.0
    error_squared: float = 0.0
    update_squared: float = 0.0
    error_times_update: float = 0.0

    @staticmethod
    def measure(exact: Tensor, written: Tensor, update: Tensor | None) -> "Rounding":
        exact = exact.flatten().double()  # In fp32 the squares of extreme weights overflow or vanish.
        error = written.flatten().double().sub_(exact)
        sums = [exact @ exact, error @ error]
        if update is not None:
            update = update.flatten().double()
            sums += [update @ update, error @ update]
        return Rounding(*map(float, sums))

    def __add__(self, other: Any) -> "Rounding":
        return Rounding(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def figures(self) -> dict[str, float]:
        """`update_kept` is the length of the real change along the intended one, as a share of the latter.

        `update_noise` is the length of the rest of the real change, in the same unit.
        """
        relative = math.sqrt(self.error_squared / self.exact_squared) if self.exact_squared else 0.0
        if not self.update_squared:
            return {"relative_error": relative}
        along = self.error_times_update / self.update_squared
        across = math.sqrt(max(0.0, self.error_squared / self.update_squared - along**2))
        return {"relative_error": relative, "update_kept": 1 + along, "update_noise": across}


def summarize(weights: Mapping[str, Rounding]) -> dict[str, Any]:
    """Figures for all the weights that were rounded, for each transformer layer, and for each module."""
    layers: dict[str, Rounding] = {}
    for name, rounding in weights.items():
        layer = "other" if layer_of(name) is None else str(layer_of(name))
        layers[layer] = layers.get(layer, Rounding()) + rounding
    return {
        "format_version": FORMAT_VERSION,
        **sum(layers.values(), Rounding()).figures(),
        "layers": {layer: rounding.figures() for layer, rounding in layers.items()},
        "modules": {module_of(name): rounding.figures() for name, rounding in weights.items()},
    }
