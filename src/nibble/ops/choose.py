"""The one choice of kernels for a device and a model, with a reason for each operation that is slow."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from nibble.nvfp4 import Packed
from nibble.ops.add_norm import reference as add_norm
from nibble.ops.attend.sizes import HEAD_SIZES, fused_suits, padded_length
from nibble.ops.copies import reference as copies
from nibble.ops.experts import reference as experts
from nibble.ops.gated_norm import reference as gated_norm
from nibble.ops.linear import reference as products
from nibble.ops.linear.projection import Projection
from nibble.ops.linear.table import Table
from nibble.ops.rope import reference as rope
from nibble.ops.route import reference as route
from nibble.ops.sample import reference as sample
from nibble.ops.score import reference as score
from nibble.ops.score.reference import Scores
from nibble.ops.sinkhorn import reference as sinkhorn

KERNELS = ("add_norm", "rope", "route", "experts", "score", "convolve", "attend", "recur")
"""The operations of training that Triton has kernels for."""


class Needs(NamedTuple):
    """All that the choice goes by. A plan may state it for a GPU that is not there."""

    device: str
    has_triton: bool
    dtype: torch.dtype
    backend: str
    fused: bool
    lora_rank: int
    dropout: float
    heads: Collection[tuple[int, int]]
    """The sizes of keys and values."""
    is_recurrent: bool
    scans: bool = False
    """Whether that recurrence is Mamba-2's."""


class Operations(NamedTuple):
    """Each has the signature of its reference. Attention and recurrence are the context's."""

    linear: Callable[..., Tensor] = products.linear
    linears: Callable[..., list[Tensor]] = products.linears
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_norm.add_norm
    gated_norm: Callable[..., Tensor] = gated_norm.gated_norm
    rope: Callable[..., list[Tensor]] = rope.rope
    route: Callable[..., tuple[Tensor, Tensor]] = route.route
    experts: Callable[..., Tensor] = experts.experts
    score: Callable[..., Scores] = score.score
    sample: Callable[..., tuple[Tensor, Tensor]] = sample.sample
    embed: Callable[..., Tensor] = products.linear
    sinkhorn: Callable[..., Tensor] = sinkhorn.sinkhorn
    add_norm_copies: Callable[..., tuple[Tensor, Tensor]] = copies.add_norm
    mix_copies: Callable[..., Tensor] = copies.mix


@dataclass(frozen=True)
class Kernels:
    needs: Needs

    @cached_property
    def slow(self) -> Mapping[str, str]:
        """Why each of these operations trains with its reference."""
        needs, slow = self.needs, {}
        if not needs.has_triton:
            lack = (
                "this runs on the CPU"
                if needs.device == "cpu"
                else "this needs Triton and an Ampere GPU or later"
            )
            return dict.fromkeys(KERNELS, lack)
        if not needs.fused or needs.backend == "torch":
            return dict.fromkeys(KERNELS, "model.backend is torch" if needs.fused else "model.fused is false")
        if needs.backend == "te":
            slow["experts"] = "model.backend is te"
        elif needs.dropout:
            slow["experts"] = "their kernels have no lora.dropout"
        if not any(fused_suits(*sizes, needs.dtype.itemsize) for sizes in needs.heads):
            slow["attend"] = _HEADS if needs.heads else "this model has no attention that the kernels suit"
        if needs.scans:
            slow["recur"] = "Mamba-2's scan is a few batched products, and has no kernel"
        elif needs.device == "cpu" or needs.dtype == torch.float32:  # Gradients would be 1% off.
            slow["recur"] = "its kernels would multiply fp32 as TF32"
        return slow

    @property
    def is_fused(self) -> bool:
        return len(self.slow) < len(KERNELS)

    def padded(self, tokens: int) -> int:
        """The tokens that the layers see of a micro-batch."""
        return tokens if "attend" in self.slow else padded_length(tokens, self.needs.device)

    @cached_property
    def training(self) -> Operations:
        if not self.is_fused:
            return Operations()
        from nibble.ops.add_norm.fused import add_norm
        from nibble.ops.experts.fused import experts
        from nibble.ops.experts.projections import linear, linears
        from nibble.ops.gated_norm.fused import gated_norm
        from nibble.ops.rope.fused import rope
        from nibble.ops.route.fused import route
        from nibble.ops.score.fused import score
        from nibble.ops.sinkhorn.fused import sinkhorn

        fused = {"add_norm": add_norm, "rope": rope, "route": route, "experts": experts, "score": score}
        usual = Operations() if "experts" in self.slow else Operations(linear, linears)  # They share kernels.
        chosen = {name: fused[name] for name in fused.keys() - self.slow.keys()}
        return _with_fused_copies(usual)._replace(gated_norm=gated_norm, sinkhorn=sinkhorn, **chosen)  # type: ignore[arg-type]

    @cached_property
    def decoding(self) -> Operations:
        """They read the published LoRA. With Triton, the host never waits for the GPU."""
        if not self.needs.has_triton:
            linears = Projection.as_published, products.published_linears
            return Operations(*linears, experts=experts.published, embed=Table.as_published)
        from nibble.ops.add_norm.fused import of_few_rows
        from nibble.ops.experts.decoding import experts as few_experts
        from nibble.ops.experts.fused import published
        from nibble.ops.gated_norm.fused import gated_norm
        from nibble.ops.linear import decoding
        from nibble.ops.rope.decoding import rope
        from nibble.ops.route.fused import route
        from nibble.ops.sample import fused
        from nibble.ops.sinkhorn.fused import sinkhorn

        mlps = few_experts if "experts" in self.slow else partial(few_experts, of_many_rows=published)
        layers = decoding.linear, decoding.linears, of_few_rows, gated_norm, rope, route, mlps
        sampling = partial(sample.sample, by_runs=fused)
        return _with_fused_copies(
            Operations(*layers, sample=sampling, embed=Table.as_published, sinkhorn=sinkhorn)
        )

    def report(self, packed: Collection[Packed], backend: str, *load: int) -> dict[str, dict[str, str]]:
        """Each operation's `kernel`, and the `reason` where that is not the fastest. See report.py."""
        needs, unused = self.needs, () if self.needs.is_recurrent else ("convolve", "recur")
        found = {"linear": self._products(packed, backend, *load)} | {
            name: {"kernel": "torch", "reason": self.slow[name]}
            if name in self.slow
            else {"kernel": "Triton"}
            for name in KERNELS
            if name not in unused
        }
        if "attend" not in self.slow and not all(
            fused_suits(*sizes, needs.dtype.itemsize) for sizes in needs.heads
        ):
            found["attend"] = {"kernel": "Triton and torch", "reason": _HEADS}
        decoding = (
            {"kernel": "Triton"} if needs.has_triton else {"kernel": "torch", "reason": self.slow["attend"]}
        )
        return found | {"decoding": decoding}

    def _products(self, packed: Collection[Packed], backend: str, *load: int) -> dict[str, str]:
        if not packed or backend != "triton":
            return {"kernel": "Transformer Engine" if packed and backend == "te" else "torch"}
        from nibble.nvfp4.kernels.dispatch import describe

        return describe(packed, self.needs.dtype, self.needs.lora_rank, *load)


def _with_fused_copies(operations: Operations) -> Operations:
    from nibble.ops.copies import fused

    return operations._replace(add_norm_copies=fused.add_norm, mix_copies=fused.mix)


REFERENCE = Kernels(Needs("cpu", False, torch.float32, "torch", False, 0, 0.0, (), False))
_HEADS = f"its kernels take heads of 16 to {HEAD_SIZES[2][-1]}, and in fp32 to {HEAD_SIZES[4][-1]}"


def in_a_line(report: Mapping[str, Mapping[str, str]]) -> str:
    """Such as `Kernels: Triton for rope, route; torch for experts (model.backend is te).`"""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name, choice in report.items():
        groups.setdefault((choice["kernel"], choice.get("reason")), []).append(name)
    if {kernel for kernel, _ in groups} == {"torch"}:
        return f"Kernels: plain torch, since {report['attend']['reason']}."
    parts = (
        f"{kernel} for {', '.join(names)}" + f" ({why})" * bool(why)
        for (kernel, why), names in groups.items()
    )
    return f"Kernels: {'; '.join(parts)}."
