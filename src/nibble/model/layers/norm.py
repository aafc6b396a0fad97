"""RMS normalisation. Megatron's own refuses sequence parallelism without Transformer Engine."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from nibble.model.loader import Loader
from nibble.nvfp4.cards import runs_triton


class RmsNorm(nn.Module):
    def __init__(self, loader: Loader, module: str, eps: float, **_: Any) -> None:
        super().__init__()
        self.weight, self.eps = loader.parameter(f"{module}.weight"), eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)

    def after_adding(self, x_BD: Tensor, added_BD: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """For decoding: the residual stream with a block's output added, and the norm of that."""
        if runs_triton(x_BD.device):
            from nibble.model.kernels import rows

            return rows.add_and_norm(x_BD, added_BD, scale, self.weight, self.eps)
        x_BD = x_BD.add(added_BD, alpha=scale)
        return x_BD, self.forward(x_BD)
