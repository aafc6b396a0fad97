"""flash-linear-attention's kernels for Kimi's delta rule. All that bends that library is here.

At first use it compiles every tiling of each kernel in turn, well over a hundred, to time them. That
holds up a first step for many minutes, so each kernel is left two.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from torch import Tensor

USUAL_BLOCK, USUAL_WARPS, USUAL_STAGES = 64, 4, 2


def kimis_rule(inputs: list[Tensor], states_NHKV: Tensor, bounds: Tensor, bounds_on_host: Tensor) -> Any:
    """The results of runs that lie end to end, and the states after them."""
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    runs = {"cu_seqlens": bounds, "cu_seqlens_cpu": bounds_on_host}
    return rule()(*(x.unsqueeze(0) for x in inputs), initial_state=states_NHKV, **options, **runs)


@cache
def rule() -> Callable[..., Any]:
    from fla.ops.kda import chunk_kda

    for tuner in set(tuners()):
        # After the library's own pruning, which leaves out tilings that are known to be wrong.
        tuner.prune_configs = lambda arguments, prune=tuner.prune_configs: few_of(prune(arguments))
    return chunk_kda


def tuners() -> Iterator[Any]:
    """Those of the library's modules that are loaded."""
    from triton.runtime.autotuner import Autotuner, Heuristics

    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith("fla.") else ():
            while isinstance(kernel, Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, Autotuner):
                yield kernel


def few_of(tilings: Sequence[Any]) -> list[Any]:
    """The most usual one, and one with smaller blocks and fewer stages, which fits any GPU."""

    def nearest(block: int, stages: int) -> Any:
        def distance(tiling: Any) -> tuple[int, ...]:
            blocks = sum(abs(size - block) for size in tiling.kwargs.values() if isinstance(size, int))
            return blocks, abs(tiling.num_warps - USUAL_WARPS), abs(tiling.num_stages - stages)

        return min(tilings, key=distance)

    usual, small = nearest(USUAL_BLOCK, USUAL_STAGES), nearest(USUAL_BLOCK // 2, 1)
    return [usual] if usual is small else [usual, small]
