"""torch's fused AdamW, for which a weight that lives in host memory comes to the device and goes back."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nibble.model.loading.loader import Held
from nibble.system.pinned import pinned_zeros
from nibble.train.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")


def visiting(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, non_blocking=True, copy=True)


class AdamW(torch.optim.AdamW):
    # torch hides these two from its compiler, and takes seconds to import that for the purpose.
    add_param_group = inspect.unwrap(torch.optim.AdamW.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.AdamW.zero_grad)

    def __init__(self, held: Sequence[Held], settings: TrainSettings, device: torch.device) -> None:
        """The moments are made now, so that a lack of memory shows before the first step."""
        parameters = [each.parameter for each in held]
        super().__init__(parameters, settings.lr, settings.betas, weight_decay=settings.weight_decay)
        self._held, self._device = held, device

        def zeros(each: Held) -> Tensor:
            like = each.parameter
            return (
                pinned_zeros(like.shape, like.dtype, device) if each.is_offloaded else torch.zeros_like(like)
            )

        for each in held:
            moments = {moment: zeros(each) for moment in MOMENTS}
            self.state[each.parameter] = {"step": torch.zeros((), device=device), **moments}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Every weight has a gradient. The host may read the offloaded ones once the device is done."""
        if resident := [each.parameter for each in self._held if not each.is_offloaded]:
            self._update(resident, [self._tensors(parameter) for parameter in resident])
        for parameter in (each.parameter for each in self._held if each.is_offloaded):
            here = [visiting(tensor, self._device) for tensor in self._tensors(parameter)]
            self._update([parameter], [here])
            for home, updated in zip(self._tensors(parameter)[1:], here[1:], strict=True):
                home.copy_(updated, non_blocking=True)

    def _tensors(self, parameter: nn.Parameter) -> list[Tensor]:
        assert parameter.grad is not None
        return [parameter.grad, parameter, *(self.state[parameter][moment] for moment in MOMENTS)]

    def _update(self, parameters: Sequence[nn.Parameter], tensors: Sequence[Sequence[Tensor]]) -> None:
        [group], (gradients, weights, means, squares) = (
            self.param_groups,
            map(list, zip(*tensors, strict=True)),
        )
        steps = [self.state[parameter]["step"] for parameter in parameters]
        rules = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        rules["beta1"], rules["beta2"] = group["betas"]
        adamw(weights, gradients, means, squares, [], steps, fused=True, **rules)
