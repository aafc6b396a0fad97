"""Attention over a whole prefix tree, in one launch forward and two or three backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibble.nvfp4.gpus import capability
from nibble.ops.attend import tree_kernels, tree_tiles
from nibble.ops.attend.blocks import Visits
from nibble.ops.attend.paged_store import interpreters_limit, padded_size
from nibble.ops.attend.sizes import BLOCK
from nibble.ops.attend.tree_tiles import Tile

NUMBERS_TO_ADD = 2048  # In a program.


class TreeMask(NamedTuple):
    """What all layers with one kind of mask share."""

    visits: Visits
    ends_T: Tensor
    depths_T: Tensor
    earliest_T: Tensor | None


def attend(
    q_THK: Tensor,
    k_TGK: Tensor,
    v_TGV: Tensor,
    mask: TreeMask,
    chosen_TB: Tensor | None,
    scale: float,
    sinks_H: Tensor | None = None,
) -> Tensor:
    """T is a whole number of blocks. `chosen` has a bit for each key, and only a visible one's is set."""
    inputs = q_THK.contiguous(), k_TGK.contiguous(), v_TGV.contiguous()
    return _Attend.apply(*inputs, mask, chosen_TB, float(scale), sinks_H)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q_THK: Tensor,
        k_TGK: Tensor,
        v_TGV: Tensor,
        mask: TreeMask,
        chosen_TB: Tensor | None,
        scale: float,
        sinks_H: Tensor | None,
    ) -> Tensor:
        chosen_TW = None if chosen_TB is None else chosen_TB.view(torch.int32)
        ctx.launcher = launch = _Launcher(q_THK, v_TGV, mask, chosen_TW, scale)
        (tokens, heads, _), tile = q_THK.shape, launch.tiles.forward
        out_THV = q_THK.new_empty(tokens, heads, v_TGV.shape[2])
        logs_HT = q_THK.new_empty(heads, tokens, dtype=torch.float32)
        inputs = q_THK, launch.walked(k_TGK, tile), launch.walked(v_TGV, tile)
        launch(
            "attend_tree", tile, tokens * heads, *inputs, out_THV, logs_HT, sinks_H, mask.visits.of_queries
        )
        ctx.save_for_backward(q_THK, k_TGK, v_TGV, out_THV, logs_HT)
        return out_THV

    @staticmethod
    def backward(ctx: Any, grad_THV: Tensor) -> tuple[Tensor | None, ...]:
        q_THK, k_TGK, v_TGV, out_THV, logs_HT = ctx.saved_tensors
        launch, (tokens, heads, _), grad_THV = ctx.launcher, q_THK.shape, grad_THV.contiguous()
        tiles, visits, block = launch.tiles, launch.visits, BLOCK[q_THK.device.type]
        grad_THK, means_HT, tile = torch.empty_like(q_THK), torch.empty_like(logs_HT), tiles.queries
        inputs = q_THK, launch.walked(k_TGK, tile), launch.walked(v_TGV, tile), out_THV, grad_THV, logs_HT
        launch("query_gradients", tile, tokens * heads, *inputs, means_HT, grad_THK, visits.of_queries)

        rows = visits.pieces * block
        k_RGK, v_RGV = (x.new_empty(rows, *x.shape[1:]) for x in (k_TGK, v_TGV))
        apart = [(tiles.keys, k_RGK, None), (tiles.values, None, v_RGV)]
        for tile, *found in apart if tiles.values else [(tiles.keys, k_RGK, v_RGV)]:
            inputs = (
                launch.walked(q_THK, tile),
                k_TGK,
                v_TGV,
                launch.walked(grad_THV, tile),
                logs_HT,
                means_HT,
            )
            launch("key_gradients", tile, rows * k_TGK.shape[1], *inputs, *found, visits.of_keys)
        if splits := visits.splits_S3.shape[0]:
            sizes = block * k_RGK.stride(0), block * v_RGV.stride(0)
            grid = -(-max(sizes) // NUMBERS_TO_ADD), splits, 2
            tree_kernels.add_pieces[grid](k_RGK, v_RGV, visits.splits_S3, *sizes, NUMBERS_TO_ADD)
        return grad_THK, k_RGK[:tokens], v_RGV[:tokens], None, None, None, None


class _Launcher:
    """What one layer's launches have in common."""

    def __init__(
        self, q_THK: Tensor, v_TGV: Tensor, mask: TreeMask, chosen_TW: Tensor | None, scale: float
    ) -> None:
        (tokens, heads, key_size), (_, key_heads, value_size) = q_THK.shape, v_TGV.shape
        self.tiles = tree_tiles.choose(capability(q_THK.device), key_size, value_size, q_THK.dtype)
        self.visits, self._last_arguments = mask.visits, ((*mask[1:], chosen_TW), scale, tokens)
        padded = padded_size(key_size), padded_size(value_size)
        self._sizes = heads, key_heads, key_size, value_size, *padded, BLOCK[q_THK.device.type]
        self._pairs = interpreters_limit(tokens * heads // key_heads)

    def walked(self, x_THX: Tensor, tile: Tile) -> Any:
        """As a kernel takes the side that it walks through."""
        if not self.tiles.in_gluon:
            return x_THX
        from nibble.nvfp4.kernels.hopper_descriptors import for_reading

        return for_reading(x_THX.flatten(1), x_THX.dtype, (tile.other, x_THX.shape[2]))

    def __call__(self, name: str, tile: Tile, rows: int, *arguments: Any) -> None:
        """For so many of the own side's tokens times its heads."""
        sizes = tree_kernels.Sizes(*self._sizes, tile.own, tile.other, self._pairs // tile.other, tile.stages)
        kernels: Any = tree_kernels
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        if self.tiles.in_gluon:
            from nibble.ops.attend import tree_hopper as kernels
            from nibble.ops.attend.warpgroups import REGISTERS

            options["maxnreg"] = REGISTERS
        getattr(kernels, name)[(rows // tile.own,)](*arguments, *self._last_arguments, sizes, **options)
