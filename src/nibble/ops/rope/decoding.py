"""A decoding step's queries and keys, in one launch."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend.paged_store import open_store, put
from nibble.ops.attend.sizes import LARGEST_FP8

HEADS_A_PROGRAM = 8


def rope(
    heads_BHR: Sequence[Tensor], angles: Tensor, interleaved: bool, norms: Sequence[Norm] = (), start: int = 0
) -> list[Tensor]:
    """Heads are equally wide, and may be slices along their last axis."""
    if start % 2 or (start and not interleaved):
        assert not norms
        rotated = rope([x[..., start:] for x in heads_BHR], angles, interleaved)
        return [torch.cat((x[..., :start], y), -1) for x, y in zip(heads_BHR, rotated, strict=True)]
    results = [x.new_empty(x.shape) for x in heads_BHR]
    _launch(heads_BHR, angles, interleaved, norms, start, results)
    return results


def rope_into_cache(
    q_BHK: Tensor,
    k_BGK: Tensor,
    v_BGK: Tensor,
    angles: Tensor,
    interleaved: bool,
    norms: Sequence[Norm],
    address: Tensor,
    slots_B: Tensor,
    fp8: bool,
) -> Tensor:
    """The queries. The keys go to a store beside their values, as `paged.write` would put them."""
    result = q_BHK.new_empty(q_BHK.shape)
    _launch((q_BHK, k_BGK), angles, interleaved, norms, 0, [result], v_BGK, address, slots_B, fp8)
    return result


def _launch(
    heads_BHR: Sequence[Tensor],
    angles: Tensor,
    interleaved: bool,
    norms: Sequence[Norm],
    start: int,
    results: Sequence[Tensor],
    v_BGR: Tensor | None = None,
    address: Tensor | None = None,
    slots_B: Tensor | None = None,
    fp8: bool = False,
) -> None:
    rows, _, size = heads_BHR[0].shape
    bounds = tuple(accumulate((triton.cdiv(x.shape[1], HEADS_A_PROGRAM) for x in heads_BHR), initial=0))
    _rotate[(rows, bounds[-1])](
        tuple(heads_BHR),
        torch.view_as_real(angles),
        tuple(norm.gains for norm in norms),
        tuple(results),
        v_BGR,
        address,
        slots_B,
        norms[0].eps if norms else 0.0,
        bounds,
        None if v_BGR is None else v_BGR.stride(),
        LARGEST_FP8 * fp8,
        tuple((x.shape[1], *x.stride()[:2]) for x in heads_BHR),
        interleaved,
        start,
        2 * angles.shape[-1],
        size,
        triton.next_power_of_2(size),
        HEADS_A_PROGRAM,
        **early(angles.device),
    )


@triton.jit
def _rotate(
    heads: tl.tuple,
    angles: tl.tensor,
    gains: tl.tuple,
    results: tl.tuple,
    values: tl.tensor,
    address: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    BOUNDS: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    LARGEST: tl.constexpr,
    SHAPES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    START: tl.constexpr,
    TURNING: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The programs from one bound to the next take one tensor. One with no result goes to the cache.

    A shape is the count of heads, and the strides of a row and of a head.
    """
    row, pair, column = tl.program_id(0), tl.arange(0, PADDED // 2)[None, :], tl.arange(0, PADDED)[None, :]
    turning, first, second = (2 * pair >= START) & (2 * pair < START + TURNING), 2 * pair, 2 * pair + 1
    if not INTERLEAVED and TURNING == PADDED:  # Said this way, the loads are wide.
        first, second = pair, pair + TURNING // 2
    elif not INTERLEAVED:
        first, second = tl.where(turning, pair, first), tl.where(turning, pair + TURNING // 2, second)
    for number in tl.static_range(len(heads)):
        if (tl.program_id(1) >= BOUNDS[number]) & (tl.program_id(1) < BOUNDS[number + 1]):
            if len(gains) > 0:
                real_gains = tl.load(gains[number] + first, first < SIZE, 0.0)
                imaginary_gains = tl.load(gains[number] + second, second < SIZE, 0.0)
            take_turn(EARLY)
            head = (tl.program_id(1) - BOUNDS[number]) * HEADS + tl.arange(0, HEADS)[:, None]
            x, exists = (
                heads[number] + row * SHAPES[number][1] + head * SHAPES[number][2],
                head < SHAPES[number][0],
            )
            real = tl.load(x + first, exists & (first < SIZE), 0.0).to(tl.float32)
            imaginary = tl.load(x + second, exists & (second < SIZE), 0.0).to(tl.float32)
            cosine = tl.load(angles + row * TURNING + 2 * pair - START, turning, 1.0)
            sine = tl.load(angles + row * TURNING + 2 * pair + 1 - START, turning, 0.0)
            inside = exists & (column < SIZE)
            if number == len(results):
                value = values + row * VALUE_STRIDES[0] + head * VALUE_STRIDES[1] + column * VALUE_STRIDES[2]
                beside = tl.load(value, inside)
                entry = open_store(address, values, LARGEST > 0) + tl.load(slots + row) * (
                    2 * SHAPES[number][0] * SIZE
                )
            if len(gains) > 0:
                factor = tl.rsqrt(tl.sum(real * real + imaginary * imaginary, 1, keep_dims=True) / SIZE + eps)
                real *= factor * real_gains.to(tl.float32)
                imaginary *= factor * imaginary_gains.to(tl.float32)
            turned = tl.interleave(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
            if number == len(results):
                put(entry + head * SIZE + column, turned.to(values.dtype.element_ty), inside, LARGEST)
                put(entry + (SHAPES[number][0] + head) * SIZE + column, beside, inside, LARGEST)
            else:
                tl.store(results[number] + (row * SHAPES[number][0] + head) * SIZE + column, turned, inside)
