"""What a warpgroup does in Hopper's attention kernels, in Gluon.

It holds 64 rows of its own side, and takes the other side's tiles from a ring, two for each step.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nibble.nvfp4.kernels import hopper_rings as rings
from nibble.nvfp4.kernels.hopper_names import barrier
from nibble.ops.attend.tree_kernels import LOG2_E

ROWS = gl.constexpr(64)
REGISTERS = 168
"""At the start. The warps that copy then give most of their own to the others."""
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Tiles(NamedTuple):
    buffers: gl.shared_memory_descriptor
    ring: rings.Ring


@gluon.jit
def attend(
    queries: gl.shared_memory_descriptor,
    tiles: Tiles,
    used: gl.tensor,
    steps: gl.tensor,
    MASKED: gl.constexpr,
    mask: gl.tuple,
    scale: gl.tensor,
    sinks: gl.tensor,
    FENCED: gl.constexpr = False,
) -> tuple[gl.tensor, gl.tensor]:
    """The results, and the logarithms of their weights to the base 2.

    The ring has been `used` so often before. `MASKED(scores, step, mask)` hides keys.
    `sinks` points to the queries' own, if they have any.
    Tiles that no tensor descriptor has copied are FENCED off for the tensor cores.
    A step's scores are made together with the last step's product with the values.
    """
    SIZE: gl.constexpr = queries.shape[1]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, layout(tiles.buffers.shape[1]))
    TOTALS_ROW: gl.constexpr = gl.SliceLayout(1, layout(SIZE))
    scale, total = scale * LOG2_E, zeros(SIZE)
    most, mass = gl.full([ROWS], -1e30, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
    keys = wait(tiles, used, FENCED)
    scores = hopper.warpgroup_mma_wait(0, [start_scores(queries, tiles, keys)])
    release(tiles, keys)
    most, mass, weights, _ = _softmax(MASKED(scores, 0, mask), most, mass, scale)
    weighted = operand(weights, SIZE)
    for step in range(1, steps):
        keys = wait(tiles, used + 2 * step, FENCED)  # The fence is for the values before them too.
        scoring = start_scores(queries, tiles, keys)
        values = wait(tiles, used + 2 * step - 1)
        adding = hopper.warpgroup_mma(weighted, tiles.buffers.index(values), total, is_async=True)
        # The tensor cores read `weighted` until the wait. Naming it there keeps its registers intact.
        scores, total, _kept = hopper.warpgroup_mma_wait(0, [scoring, adding, weighted])
        release(tiles, values)
        release(tiles, keys)
        most, mass, weights, decay = _softmax(MASKED(scores, step, mask), most, mass, scale)
        total, weighted = total * gl.convert_layout(decay, TOTALS_ROW)[:, None], operand(weights, SIZE)
    values = wait(tiles, used + 2 * steps - 1, FENCED)
    total = hopper.warpgroup_mma(weighted, tiles.buffers.index(values), total)
    release(tiles, values)
    kept = gl.full([ROWS], 1, gl.float32, BY_ROW)
    if sinks is not None:
        sink = gl.load(sinks).to(gl.float32) * LOG2_E
        higher = gl.maximum(most, sink)
        kept = gl.exp2(most - higher)
        most, mass = higher, mass * kept + gl.exp2(sink - higher)
    mass = gl.where(mass > 0, mass, 1.0)
    return total * gl.convert_layout(kept / mass, TOTALS_ROW)[:, None], most + gl.log2(mass)


@gluon.jit
def _softmax(scores: gl.tensor, most: gl.tensor, mass: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, ...]:
    higher = gl.maximum(most, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - higher[:, None]), gl.exp2(most - higher)
    return higher, mass * decay + gl.sum(weights, 1), weights, decay


@gluon.constexpr_function
def layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, layout(COLUMNS))


@gluon.jit
def operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The left one of a product of so many columns."""
    return gl.convert_layout(x.to(gl.bfloat16), gl.DotOperandLayout(0, layout(COLUMNS), 2))


@gluon.jit
def start_scores(own: gl.shared_memory_descriptor, tiles: Tiles, stage: gl.tensor) -> gl.tensor:
    """The product of an own tile and a transposed one of the ring."""
    other = tiles.buffers.index(stage).permute([1, 0])
    return hopper.warpgroup_mma(own, other, zeros(other.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def wait(tiles: Tiles, use: gl.tensor, FENCED: gl.constexpr = False) -> gl.tensor:
    stage = rings.wait_filled(tiles.ring, gl.to_tensor(use).to(gl.uint32))
    if FENCED:
        hopper.fence_async_shared()
    return stage


@gluon.jit
def release(tiles: Tiles, stage: gl.tensor) -> None:
    barrier()  # One thread arrives for the four warps.
    mbarrier.arrive(tiles.ring.emptied.index(stage))


@gluon.jit
def hold(buffer: gl.shared_memory_descriptor, tile: gl.tensor) -> gl.shared_memory_descriptor:
    buffer.store(tile)
    hopper.fence_async_shared()
    barrier()
    return buffer


@gluon.jit
def by_rows(tile: gl.tensor, buffer: gl.shared_memory_descriptor) -> gl.tensor:
    """Through a buffer that is done with, so that each thread can store 16 bytes at once."""
    barrier()
    buffer.store(tile.to(gl.bfloat16))
    barrier()
    return buffer.load(BY_ROWS)
