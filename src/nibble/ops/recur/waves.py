"""A recurrent layer over a tree of tokens. Where the tree branches, each branch goes on from the same state.

The tree is cut into runs that do not branch. A wave is all the runs with equally many runs above them.
They do not depend on each other, so they go through the rule as one batch.
"""

from collections.abc import Collection
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nibble.ops.recur.fla import kimis_rule
from nibble.ops.recur.reference import TOKENS_A_CHUNK, advance
from nibble.ops.tree import TokenTree
from nibble.system.pinned import sent


class Wave(NamedTuple):
    runs: list[range]
    origins: list[int]
    """For each run, the one in the wave before that it goes on from. In the first wave, 0."""


def waves(tree: TokenTree, longest: int) -> list[Wave]:
    """With no run longer than `longest`."""
    found: list[Wave] = []
    places = {-1: (-1, 0)}  # By a run's last node: its wave, and its number there.
    for start, stop in pairwise(tree.run_bounds()):
        for first in range(start, stop, longest):
            run, (above, origin) = range(first, min(first + longest, stop)), places[tree.parents[first]]
            if above + 1 == len(found):
                found.append(Wave([], []))
            places[run[-1]] = above + 1, len((wave := found[above + 1]).runs)
            wave.runs.append(run)
            wave.origins.append(origin)
    return found


class TreeRecurrence:
    def __init__(self, tree: TokenTree, device: torch.device, slow: Collection[str]) -> None:
        """`slow` are the operations that take their reference."""
        self._device, self._has_kernels, self._fuses = device, "recur" not in slow, "convolve" not in slow
        self._waves = waves(tree, len(tree) if self._has_kernels else TOKENS_A_CHUNK[device.type])
        self._origins = [sent(np.array(wave.origins), device) for wave in self._waves]
        self._tree = tree
        self._links: dict[int, tuple[Any, Any]] = {}  # By the convolution's width.
        # Node numbers go up by one, so that 0 is free for a row of zeros.
        self._parents = sent(np.concatenate(([0], tree.parents + 1)), device)
        rows = [[self._rows(run, wave) for run in wave.runs] for wave in self._waves]
        order = np.concatenate([run for wave in rows for run in wave])
        self._sizes = [sum(map(len, wave)) for wave in rows]
        self._order = sent(order, device)
        self._back = sent(order.argsort()[-len(tree) :], device)

    def convolve(self, x_TC: Tensor, weight_CW: Tensor) -> Tensor:
        """Over each token and its nearest ancestors."""
        if self._fuses and not weight_CW.requires_grad:
            from nibble.ops.recur.convolution import Convolve, link

            if (taps := weight_CW.shape[1]) not in self._links:
                self._links[taps] = link(self._tree.parents, taps, self._device)
            return Convolve.apply(x_TC, weight_CW, *self._links[taps])
        padded_TC, ancestors_T = functional.pad(x_TC, (0, 0, 1, 0)), self._parents[1:]
        total_TC = x_TC * weight_CW[:, -1]
        for tap_C in reversed(weight_CW.unbind(1)[:-1]):
            # Unlike `index_select`, its backward adds up in the same order every time.
            total_TC = torch.addcmul(total_TC, functional.embedding(ancestors_T, padded_TC), tap_C)
            ancestors_T = self._parents[ancestors_T]
        return total_TC.to(x_TC.dtype)

    def recur(self, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor, rate_TH: Tensor) -> Tensor:
        return self.go_on(None, q_TGK, k_TGK, v_THV, decay_TH, rate_TH)[0]

    def go_on(self, states_NHKV: Tensor | None, *inputs_T: Tensor) -> tuple[Tensor, Tensor]:
        """From one state before the roots, or from zeros. With the states after the last wave's runs."""
        if self._has_kernels and inputs_T[3].ndim == 2:
            from nibble.ops.recur.chunks import DeltaRule

            return DeltaRule.apply(self._layout, states_NHKV, *inputs_T)
        in_waves, results = [self._in_order(x).split(self._sizes) for x in inputs_T], []
        if states_NHKV is None:
            _, k_TGK, v_THV, decay_TH, _ = inputs_T
            states_NHKV = decay_TH.new_zeros(1, v_THV.shape[1], k_TGK.shape[2], v_THV.shape[2])
        for number, (origins_N, *inputs) in enumerate(zip(self._origins, *in_waves, strict=True)):
            states_NHKV = states_NHKV[origins_N]
            if self._has_kernels:
                out, states_NHKV = kimis_rule(inputs, states_NHKV, *self._bounds[number])
            else:
                inputs = [x.unflatten(0, (len(origins_N), -1)) for x in inputs]
                out, states_NHKV = checkpoint(
                    advance, *inputs, states_NHKV, use_reentrant=False, preserve_rng_state=False
                )
            results.append(out.flatten(0, 1))
        return torch.cat(results).index_select(0, self._back), states_NHKV

    def _rows(self, run: range, wave: Wave) -> np.ndarray:
        """The torch form needs the runs of a wave equally long."""
        padding = 0 if self._has_kernels else max(map(len, wave.runs)) - len(run)
        return np.pad(np.arange(run.start, run.stop) + 1, (0, padding))

    def _in_order(self, x_T: Tensor) -> Tensor:
        if self._has_kernels:  # With no padding, and with one wave in the tree's own order.
            return x_T.index_select(0, self._order - 1) if len(self._waves) > 1 else x_T
        padded_TX = functional.pad(x_T.flatten(1), (0, 0, 1, 0))
        return functional.embedding(self._order, padded_TX).unflatten(1, x_T.shape[1:])

    @cached_property
    def _layout(self) -> Any:
        from nibble.ops.recur.chunks import lay_out

        return lay_out(self._waves, self._device)

    @cached_property
    def _bounds(self) -> list[tuple[Tensor, Tensor]]:
        """Of each wave's runs: on the GPU, and on the host so that it need not wait."""
        bounds = [torch.tensor([0, *accumulate(map(len, wave.runs))]) for wave in self._waves]
        return [(on_host.to(self._device), on_host) for on_host in bounds]
