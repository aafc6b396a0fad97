"""The gated delta rule over a tree of tokens, for training. `chunk_kernels` has the arithmetic.

Each run is cut into chunks. One kernel prepares all chunks at once, and another sweeps a wave's runs from
chunk to chunk, each from the state that its parent left. Tokens stay where they are, and only the inputs
are kept for backward. R counts runs, and N chunks.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from nibble.nvfp4.gpus import capability
from nibble.ops.recur import chunk_kernels as kernels
from nibble.ops.recur.memory import TOKENS_A_KERNELS_CHUNK as CHUNK
from nibble.ops.recur.reference import LENGTH_EPSILON
from nibble.system.pinned import sent

VALUES_A_PROGRAM = LEAST_KEY = 64
"""With 32 values, in bf16, what Triton 3.6 makes of the sweeps reads stray memory on an H100."""


class Layout(NamedTuple):
    chunks_N2: Tensor
    """Each one's first token, and its length."""
    runs_R5: Tensor
    """The bounds of each one's chunks, its parent or -1, and the bounds of its children.

    A run of the last wave has one child beyond the R: the caller, who gets its last state.
    """
    waves: list[range]


def lay_out(waves: Sequence[tuple[list[range], list[int]]], device: torch.device) -> Layout:
    """From each wave's runs, and their parents' places in the wave before."""
    bounds = [0, *accumulate(len(runs) for runs, _ in waves)]
    runs = [run for wave, _ in waves for run in wave]
    chunks = [(start, min(CHUNK, run.stop - start)) for run in runs for start in run[::CHUNK]]
    firsts = np.cumsum([0, *(len(run[::CHUNK]) for run in runs)])
    origins = [*(origins for _, origins in waves), range(len(waves[-1][0]))]
    # These never fall, since the tree is in depth-first order. So a run's children are neighbours.
    parents = np.concatenate([np.add(each, at) for each, at in zip(origins, [-1, *bounds], strict=False)])
    children = parents.searchsorted(np.arange(len(runs) + 1))
    table = np.stack((firsts[:-1], firsts[1:], parents[: len(runs)], children[:-1], children[1:]), 1)
    moved = (sent(np.array(each, np.int32), device) for each in (chunks, table))
    return Layout(next(moved), next(moved), [range(*pair) for pair in pairwise(bounds)])


class DeltaRule(torch.autograd.Function):
    """From one state before the roots, or from None. With the states after the last wave's runs."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, state_1HKV: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.layout, rule = layout, _Pass(layout, state_1HKV, *inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(state_1HKV, *inputs)
        after_RHKV = rule.sweep(out_THV := rule.like_values(), None)
        return out_THV, after_RHKV[layout.waves[-1].start + 1 :]

    @staticmethod
    def backward(ctx: Any, d_out_THV: Tensor | None, d_last: Tensor | None) -> tuple[Tensor | None, ...]:
        rule = _Pass(ctx.layout, *ctx.saved_tensors)
        d_out_THV = rule.like_values().zero_() if d_out_THV is None else d_out_THV.contiguous()
        corrections_THV, d_errors_THV = rule.like_values(), rule.like_values()
        rule.sweep(corrections_THV, states_NHKV := rule.chunk_states())
        d_before_RHKV = rule.sweep_back(d_out_THV, d_last, d_errors_THV, d_states := rule.chunk_states())
        d_state = d_before_RHKV[: ctx.layout.waves[0].stop].sum(0, True) if ctx.needs_input_grad[1] else None
        return None, d_state, *rule.gradients(d_out_THV, corrections_THV, d_errors_THV, states_NHKV, d_states)


class _Pass:
    """The launches over one layer's inputs, whose chunks it has prepared."""

    def __init__(self, layout: Layout, state_1HKV: Tensor | None, *inputs: Tensor) -> None:
        self.layout, self.state_1HKV = layout, state_1HKV
        self.q, self.k, self.v = q, k, v = [x if x[0].is_contiguous() else x.contiguous() for x in inputs[:3]]
        self.decay_TH, self.rate_TH = (x.contiguous() for x in inputs[3:])
        (_, heads, value), key, count = v.shape, k.shape[2], len(layout.chunks_N2)
        self.state_shape, padded = (heads, key, value), max(triton.next_power_of_2(key), LEAST_KEY)
        strides = (x.stride(0) for x in (q, k, v))
        self.sizes = kernels.Sizes(heads, heads // k.shape[1], key, padded, value, VALUES_A_PROGRAM, *strides)
        self.pairs_NH2CC = q.new_empty(count, heads, 2, CHUNK, CHUNK)
        self.gains_NH5C = q.new_empty(count, heads, 5, CHUNK, dtype=torch.float32)
        self._launch("prepare", (count, heads), *self._with_rates, self.pairs_NH2CC, self.gains_NH5C)

    def like_values(self) -> Tensor:
        return self.v.new_empty(self.v.shape)

    def chunk_states(self) -> Tensor:
        return self.v.new_empty(len(self.layout.chunks_N2), *self.state_shape)

    def sweep(self, out_THV: Tensor, states_NHKV: Tensor | None) -> Tensor:
        """Returns the state before the roots, and then that after each run."""
        after_RHKV = self.gains_NH5C.new_empty(len(self.layout.runs_R5) + 1, *self.state_shape)
        after_RHKV[:1] = 0 if self.state_1HKV is None else self.state_1HKV
        for wave in self.layout.waves:
            self._over_runs("sweep", wave, self.v, after_RHKV, out_THV, states_NHKV)
        return after_RHKV

    def sweep_back(self, d_out: Tensor, d_last: Tensor | None, d_errors: Tensor, d_states: Tensor) -> Tensor:
        """Returns the gradient of the state before each run."""
        runs = len(self.layout.runs_R5)
        d_before_RHKV = self.gains_NH5C.new_empty(runs, *self.state_shape)
        if d_last is not None:
            d_before_RHKV = torch.cat((d_before_RHKV, d_last))
        for wave in reversed(self.layout.waves):
            self._over_runs("sweep_back", wave, d_out, d_before_RHKV, len(d_before_RHKV), d_errors, d_states)
        return d_before_RHKV

    def gradients(self, *swept: Tensor) -> tuple[Tensor, ...]:
        (tokens, groups, key), heads = self.k.shape, self.sizes.heads
        d_qk_2THK, d_v = self.q.new_empty(2, tokens, heads, key), self.like_values()
        d_decay, d_rate = torch.empty_like(self.decay_TH), torch.empty_like(self.rate_TH)
        found = *d_qk_2THK, d_v, d_decay, d_rate
        self._launch("gradients", (len(self.pairs_NH2CC), heads), *self._with_rates, self.v, *swept, *found)
        return *reduce(torch.add, d_qk_2THK.unflatten(2, (groups, -1)).unbind(3)), d_v, d_decay, d_rate

    @property
    def _with_rates(self) -> tuple[Any, ...]:
        return self.decay_TH, self.rate_TH, self.sizes.key_size**-0.5, LENGTH_EPSILON

    def _over_runs(self, name: str, wave: range, *arguments: Any) -> None:
        grid = len(wave), self.sizes.heads, triton.cdiv(self.sizes.value_size, self.sizes.value_block)
        self._launch(
            name, grid, self.layout.runs_R5, wave.start, self.pairs_NH2CC, self.gains_NH5C, *arguments
        )

    def _launch(self, name: str, grid: tuple[int, ...], *arguments: Any) -> None:
        # Only Hopper's products read their operands where they lie, and so leave four warps the registers.
        is_hopper = self.q.device.type != "cpu" and capability(self.q.device) == (9, 0)
        warps = 4 if is_hopper and name != "gradients" else 8
        getattr(kernels, name)[grid](
            self.layout.chunks_N2, self.q, self.k, *arguments, self.sizes, num_warps=warps, num_stages=1
        )
