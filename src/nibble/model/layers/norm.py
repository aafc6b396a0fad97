"""RMS normalisation. Megatron's own refuses sequence parallelism without Transformer Engine."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from nibble.model.loader import Loader


class RmsNorm(nn.Module):
    def __init__(self, loader: Loader, module: str, eps: float, **_: Any) -> None:
        super().__init__()
        self.weight, self.eps = loader.parameter(f"{module}.weight"), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)
