"""The LoRA of offloaded experts, where the GPU has no room for it either.

The master weights are in host memory, and there the optimizer, the saves and RL's copies find them. A layer
computes with stand-ins in its stage, which arrive with its experts. A factor that experts share stays.
"""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor, nn

from nibble.model.loading.offload import Offload
from nibble.ops.linear.projection import Lora
from nibble.system.pinned import parked


class OffloadedLora(Lora):
    def __init__(self, lora: Lora, away: Collection[str], offload: Offload, layer: int, name: str) -> None:
        """It takes the place of `lora`, of whose sides `a` and `b` those that are `away` are on the host."""
        super().__init__(lora.a, lora.b, lora.scale, lora.dtype, lora.dropout)
        self._masters, self._offload, self._layer = lora.masters, offload, layer
        self._names = {side: f"{name}.{side}" for side in away}
        for side in away:
            master = getattr(lora, side)
            staged = nn.Parameter(offload.adopt_factor(layer, self._names[side], master.data).data)
            staged.register_post_accumulate_grad_hook(partial(_send_home, master))
            setattr(self, side, staged)

    @property
    def masters(self) -> tuple[nn.Parameter, nn.Parameter]:
        return self._masters

    def _publish(self, side: str, master: Tensor, dtype: torch.dtype) -> Tensor:
        if side not in self._names:
            return super()._publish(side, master, dtype)
        rounded = master.to(self._offload.device).to(self.dtype).to(dtype)
        return self._offload.publish(self._layer, self._names[side], rounded)


def _send_home(master: nn.Parameter, staged: Tensor) -> None:
    """Autograd calls this once it has summed over a wave. The host may read the result after the pass."""
    gradient, staged.grad = staged.grad, None
    if gradient is None:
        return
    if master.grad is None:
        master.grad = parked(gradient)
    else:
        master.grad.copy_(gradient.add_(master.grad.to(gradient.device, non_blocking=True)), True)
