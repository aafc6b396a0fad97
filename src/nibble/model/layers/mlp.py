"""MLPs: a dense one, and a mixture of experts with its router and its shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from nibble.errors import Refusal
from nibble.model.architecture import Experts
from nibble.model.contexts import tiles
from nibble.model.contexts.interface import Context, Route, Run
from nibble.model.loading.loader import Loader
from nibble.model.part import Part, Weight, within
from nibble.ops.cost import Cost, Load
from nibble.ops.experts import memory
from nibble.ops.experts.biases import Biases
from nibble.ops.experts.reference import SWIGLU, Activation, Mlp
from nibble.ops.route.reference import Routing
from nibble.ops.streams import together


@dataclass(frozen=True)
class DenseMlp(Part):
    can_tile = True

    width: int
    activation: Activation = SWIGLU
    gated: bool = True
    """Without a gate, the activation is a squared ReLU."""

    def weights(self, layer: int, hidden: int, experts: int = 0) -> Iterator[tuple[str, Weight]]:
        if self.gated:
            yield "gate_proj.weight", Weight((self.width, hidden), 0, experts)
        yield "up_proj.weight", Weight((self.width, hidden), 0, experts)
        yield "down_proj.weight", Weight((hidden, self.width), 1, experts)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _Dense(loader, prefix, self.activation)

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        return memory.dense(load, prefix, is_clamped=self.activation.limit > 0)


@dataclass(frozen=True)
class Mixture(Part):
    can_tile = True

    experts: Experts
    activation: Activation = SWIGLU
    gated: bool = True
    latent: int = 0
    """Unless it is 0, the routed experts work at this width, between two projections that they share."""

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        shape = self.experts
        yield f"{shape.router}.weight", Weight((shape.count, hidden))
        if layer in shape.by_token:
            yield (
                f"{shape.router}.tid2eid",
                Weight((shape.vocabulary, shape.topk), is_exact=True, choices=shape.count),
            )
        elif shape.scoring != "softmax" or shape.biased:
            yield self.bias_name, Weight((shape.count,), is_exact=True)
        expert = DenseMlp(shape.width, gated=self.gated)
        yield from within("experts", expert.weights(layer, self.latent or hidden, shape.count))
        if self.latent:
            yield "fc1_latent_proj.weight", Weight((self.latent, hidden))
            yield "fc2_latent_proj.weight", Weight((hidden, self.latent))
        if shape.biased:  # The experts' projections are then biased too.
            yield "experts.gate_proj.bias", Weight((shape.width,), 0, shape.count)
            yield "experts.up_proj.bias", Weight((shape.width,), 0, shape.count)
            yield "experts.down_proj.bias", Weight((hidden,), None, shape.count)
        if shape.shared_width:
            yield from within(shape.shared, replace(expert, width=shape.shared_width).weights(layer, hidden))
        if shape.shared_gate:
            yield f"{shape.shared}_gate.weight", Weight((1, hidden))

    @property
    def bias_name(self) -> str:
        shape = self.experts
        return shape.bias or f"{shape.router}.{'bias' if shape.biased else 'e_score_correction_bias'}"

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _Mixture(loader, self, prefix, layer)

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        narrow = replace(load, hidden=self.latent * load.size) if self.latent else load
        is_clamped = self.activation.limit > 0
        routed = memory.routed(narrow, experts := f"{prefix}.experts", shape := self.experts, is_clamped)
        if self.latent:
            around = (load.matrix(f"{prefix}.fc{n}_latent_proj").lora(load.own_tokens, True) for n in (1, 2))
            routed = routed._replace(kept=routed.kept + sum(around))
        if not shape.shared_width:
            return routed
        shared = memory.dense(load, f"{prefix}.{shape.shared}", shape.shared_gate, is_clamped)
        # Where nothing is gathered, the kernels of both keep the same input.
        twice = (
            "experts" not in load.slow
            and not self.latent
            and memory.keeps_input(load, experts)
            and load.tp * load.ep * load.etp == 1
        )
        return Cost(
            shared.kept + routed.kept - twice * load.tokens * load.hidden, max(shared.passing, routed.passing)
        )


class _Projections(nn.Module):
    def __init__(self, loader: Loader, prefix: str, activation: Activation, count: int = 1) -> None:
        super().__init__()
        has_gate = f"{prefix}.gate_proj.weight" in loader.architecture.weights
        self.gate_proj = loader.projection(f"{prefix}.gate_proj") if has_gate else None
        self.up_proj, self.down_proj = (loader.projection(f"{prefix}.{name}_proj") for name in ("up", "down"))
        held = loader.ranks.experts(count) if count > 1 else range(1)
        biases = Biases()
        if f"{prefix}.down_proj.bias" in loader.architecture.weights:
            gate, up, down = (loader.parameter(f"{prefix}.{name}_proj.bias") for name in Biases._fields)
            biases = Biases(gate, up, None if loader.ranks.groups.expt_tp.rank() else down)
        self.mlp = Mlp(self.gate_proj, self.up_proj, self.down_proj, activation, held, count, biases)


class _Dense(_Projections):
    def forward(self, x_SD: Tensor, context: Context, is_last: bool = False) -> Tensor:
        """If it `is_last` in its block, recomputing leaves out its last product."""
        if context.tile:
            return tiles.pointwise(partial(self, is_last=is_last), x_SD, context)
        return context.scatter(self.partial_sum(x_SD, context, not (is_last and context.is_recomputing)))

    def partial_sum(
        self, x_SD: Tensor, context: Context, is_read: bool, gate_1D: Tensor | None = None
    ) -> Tensor:
        """This tensor rank's."""
        x_TD = context.gather(x_SD)
        gates_T1 = None if gate_1D is None else functional.linear(x_TD, gate_1D).sigmoid()
        return context.ops.experts(self.mlp, x_TD, None, gates_T1, is_read)


class RoutedExperts(_Projections):
    def forward(
        self, x_ND: Tensor, chosen_NK: Tensor, mixing_NK: Tensor, context: Context, is_read: bool
    ) -> Tensor:
        return context.ops.experts(self.mlp, x_ND, chosen_NK, mixing_NK, is_read)


class Router(nn.Module):
    def __init__(
        self,
        routing: Routing,
        layer: int,
        weight_ED: Tensor,
        bias_E: Tensor | None,
        table_VK: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.routing, self.layer, self.weights = routing, layer, (weight_ED, bias_E)
        self.table_VK = table_VK

    def forward(self, x_SD: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        given_SK = (
            context.routes(self.layer)
            if self.table_VK is None
            else self.table_VK[context.routed_tokens].int()
        )
        chosen_SK, mixing_SK = context.ops.route(x_SD, *self.weights, self.routing, given_SK, context.live)
        if context.chosen is not None:
            context.chosen[self.layer] = chosen_SK
        return chosen_SK, mixing_SK


class _Mixture(nn.Module):
    def __init__(self, loader: Loader, part: Mixture, prefix: str, layer: int) -> None:
        super().__init__()
        shape, self.shared, self.replica = part.experts, None, loader.replica
        bias_E, table_VK = (
            loader.parameter(name) if name in loader.architecture.weights else None
            for name in (f"{prefix}.{part.bias_name}", f"{prefix}.{shape.router}.tid2eid")
        )
        if table_VK is not None and not 0 <= table_VK.min() <= table_VK.max() < shape.count:
            raise Refusal(
                f"{prefix}.{shape.router}.tid2eid names experts that are not among the {shape.count}"
            )
        weight_ED = loader.parameter(f"{prefix}.{shape.router}.weight")
        self.router = Router(shape, layer, weight_ED, bias_E, table_VK)
        self.experts = RoutedExperts(loader, f"{prefix}.experts", part.activation, shape.count)
        if shape.shared_width:
            self.shared = _Dense(loader, f"{prefix}.{shape.shared}", part.activation)
        self.gate_1D = loader.parameter(f"{prefix}.{shape.shared}_gate.weight") if shape.shared_gate else None
        self.latent: Any = (
            nn.ModuleList(
                loader.projection(f"{prefix}.fc{number}_latent_proj") for number in (1, 2) if part.latent
            )
            or None
        )

    def forward(self, x_SD: Tensor, context: Context, is_last: bool = False) -> Tensor:
        if context.tile:
            return tiles.pointwise(partial(self, is_last=is_last), x_SD, context)
        is_read = not (is_last and context.is_recomputing)
        route, run = (
            partial(self.router, context=context),
            partial(self.experts, context=context, is_read=is_read or self.latent is not None),
        )
        through = context.through_experts if self.latent is None else partial(self._through_latent, context)
        if self.shared is None:
            return through(route, run, x_SD)
        # Through the view, the routed side's gradients are summed before they meet the shared side's.
        routed_SD, shared_TD = together(
            partial(through, route, run, x_SD.view_as(x_SD)),
            partial(self.shared.partial_sum, x_SD, context, is_read, self.gate_1D),
        )
        return routed_SD + context.scatter(shared_TD)

    def _through_latent(self, context: Context, route: Route, run: Run, x_SD: Tensor) -> Tensor:
        """The router reads the whole hidden state. The narrow one is all that training's ranks exchange."""
        narrow, widen = self.latent
        routed_ND = x_SD if context.live is None else self.replica.gather(x_SD)
        y_SL = context.through_experts(lambda _: route(routed_ND), run, context.ops.linear(narrow, x_SD))
        return context.ops.linear(widen, y_SL)
