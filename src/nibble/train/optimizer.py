"""AdamW over the fp32 master weights, with gradients summed across micro-batches and ranks."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.parallel.ranks import Shard
from nibble.train.adamw import MOMENTS, AdamW, visiting
from nibble.train.settings import TrainSettings


class Diverged(Refusal):
    """The weights in memory are lost, and must not be saved."""


class Optimizer:
    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        self.ranks, self.held, self.settings = model.ranks, model.trainable, settings
        self.model = model
        self.parameters = [held.parameter for held in self.held.values()]
        self.adam: torch.optim.AdamW = AdamW(list(self.held.values()), settings, self.ranks.device)
        self.apart: dict[str, Sequence[Tensor]] = {}
        """Each term's gradients, where the loss's are kept apart."""
        self.last_loss = 0.0
        self.has_moved = False
        """Set when the weights begin to change. Whoever knows them to be those of a whole step clears it."""
        self.skipped = 0
        """Updates that this process left out, since their loss or gradient was not finite."""

    @property
    def updates(self) -> int:
        return int(self.adam.state[self.parameters[0]]["step"])

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self.adam.state.values():
            state["step"].fill_(count)
        if self.model.dropout:
            self.model.dropout.updates = count

    def tensors(self) -> dict[str, tuple[Tensor, Shard]]:
        """All that a resumed run needs of the optimizer, besides `updates`."""
        return {
            f"{name}.{part}": (self.adam.state[held.parameter].get(part, held.parameter.data), held.shard)
            for name, held in self.held.items()
            for part in ("master", *MOMENTS)
        }

    def backward_apart(self, terms: Mapping[str, Tensor]) -> None:
        """In place of `sum(terms).backward()`, so that `step` can give the norm of each term's gradient."""
        for number, (name, term) in enumerate(terms.items(), 1):
            gradients = torch.autograd.grad(
                term, self.parameters, retain_graph=number < len(terms), materialize_grads=True
            )
            if name in self.apart:
                torch._foreach_add_(tuple(self.apart[name]), gradients)
            else:
                self.apart[name] = [gradient.contiguous() for gradient in gradients]

    def take_gradients(self) -> Sequence[Tensor]:
        """Those so far, which then begin anew."""
        taken = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        self.adam.zero_grad()
        return taken

    def step(self, step: int, loss: float, lr: float | None = None) -> dict[str, float]:
        """Updates the weights, unless loss or gradient is not finite. Returns the norms before clipping."""
        norms = {f"{name}_grad_norm": self._sum_over_ranks(grads) for name, grads in self.apart.items()}
        for number, parameter in enumerate(self.parameters):
            if self.apart:
                parameter.grad = reduce(Tensor.add_, (gradients[number] for gradients in self.apart.values()))
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = self._norm(gradients) if self.apart else self._sum_over_ranks(gradients)
        self.last_loss = loss
        if math.isfinite(norm + loss):
            if norm > self.settings.clip_grad:
                torch._foreach_mul_(gradients, self.settings.clip_grad / norm)
            self.adam.param_groups[0]["lr"] = self.settings.rate(step) if lr is None else lr
            self.has_moved = True
            self.adam.step()
            if self.model.dropout:
                self.model.dropout.updates += 1
            # A weight whose square overflows is as lost as one that is infinite.
            if not math.isfinite(self._norm([parameter.detach() for parameter in self.parameters])):
                raise Diverged(
                    f"step {step} made the weights too large to stay finite, and they were not saved; "
                    "lower lr or weight_decay"
                )
        else:
            self.skipped += 1
        self.discard_gradients()
        return {"grad_norm": norm, **norms}

    def discard_gradients(self) -> None:
        self.adam.zero_grad()
        self.apart = {}

    def _sum_over_ranks(self, gradients: Sequence[Tensor]) -> float:
        pairs = list(zip(gradients, self.held.values(), strict=True))
        self.ranks.sum_gradients((gradient, held.shard) for gradient, held in pairs if not held.is_offloaded)
        for gradient, held in pairs:
            if held.is_offloaded and held.shard.copies:
                self.ranks.sum_gradients([(here := visiting(gradient, self.ranks.device), held.shard)])
                gradient.copy_(here)
        return self._norm(gradients)

    def _norm(self, gradients: Sequence[Tensor]) -> float:
        counted = torch.tensor([held.shard.is_first_copy for held in self.held.values()])
        pairs = list(zip(gradients, (held.is_offloaded for held in self.held.values()), strict=True))
        resident = [gradient for gradient, is_away in pairs if not is_away]
        known = iter(torch._foreach_norm(resident) if resident else ())
        norms = [
            torch._foreach_norm([visiting(gradient, self.ranks.device)])[0] if is_away else next(known)
            for gradient, is_away in pairs
        ]
        squares = torch.stack(norms).cpu().double().square()
        return math.sqrt(self.ranks.total(squares[counted].sum()))
