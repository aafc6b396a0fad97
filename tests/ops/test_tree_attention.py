"""The kernels of attention over a tree, against a softmax that is written out in fp64."""

import numpy as np
import pytest
import torch
from tiny_models import relative_error

from nibble.ops.attend import blocks
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.sizes import BLOCK, padded_length
from nibble.ops.tree import TokenTree

pytest.importorskip("triton")

from nibble.ops.attend import fused, tree_tiles
from nibble.ops.attend.index import as_bits
from nibble.ops.attend.tree_tiles import Tile, Tiles

SCALE = 0.2


def visible(tree, length, window):
    seen = torch.zeros(length, length, dtype=torch.bool)
    for path in [*tree.paths, np.arange(len(tree), length)]:
        for depth, node in enumerate(path):
            seen[node, path[: depth + 1][-(window or 0) :]] = True
    return seen


def written_out(q, k, v, seen, sinks):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    scores = (q.transpose(0, 1) @ k.mT * SCALE).where(seen, -torch.inf)
    drain = 0 if sinks is None else sinks.view(-1, 1, 1).exp()
    return (scores.exp() / (scores.exp().sum(2, keepdim=True) + drain) @ v).transpose(0, 1)


def errors(device, dtype, heads, key_heads, key_size, value_size, kind):
    """Of the result and of three gradients. Two samples share a prompt, and another stands alone."""
    torch.manual_seed(0)
    block = BLOCK[device.type]
    prompt = [0] * (block + 5)
    tree = TokenTree([prompt + [1] * (block + 9), prompt + [2] * 11, [3] * (block // 2)])
    length, window = padded_length(len(tree), device.type), block + 3 if kind in ("window", "sinks") else None
    seen, tree, chosen = visible(tree, length, window).to(device), tree.padded(length), None
    if kind == "chosen":  # A query at the depth of `block` or more loses some keys.
        is_shallow = torch.from_numpy(tree.depths < block).to(device)[:, None]
        seen &= is_shallow | (torch.rand(length, length, device=device) < 0.5)
        chosen = as_bits(seen)
    earliest = window and Mask(window).earliest(tree.depths)
    first_query = block if kind == "after a prefix" else 0
    topk = block if kind == "chosen" else None
    *tables, pieces = blocks.blocks_of(tree, block, earliest, topk, first_query).visits(key_heads)
    arrays = *tables, tree.ends, tree.depths, earliest
    moved = [x if x is None else torch.from_numpy(x).int().to(device) for x in arrays]
    mask = fused.TreeMask(blocks.Visits(*moved[:3], pieces), *moved[3:])
    sizes = (heads, key_size), (key_heads, key_size), (key_heads, value_size), (heads, value_size)
    *inputs, grad = (torch.randn(length, *size, device=device).to(dtype).requires_grad_() for size in sizes)
    sinks = torch.linspace(-3, 5, heads, device=device) if kind == "sinks" else None
    found, expected = (
        (out[first_query:], *torch.autograd.grad(out[first_query:], inputs, grad[first_query:].to(out)))
        for out in (
            fused.attend(*inputs, mask, chosen, SCALE, sinks),
            written_out(*(x.double() for x in inputs), seen, sinks),
        )
    )
    return [
        relative_error(ours.double(), theirs.double()) for ours, theirs in zip(found, expected, strict=True)
    ]


@pytest.mark.parametrize(
    ("heads", "kind", "tiles", "piece"),
    [
        ((2, 1, 16, 16), "tree", Tiles(Tile(32, 64, 4, 1), Tile(64, 32, 4, 1), Tile(32, 32, 4, 1)), 1),
        ((2, 1, 16, 16), "after a prefix", Tiles(*[Tile(64, 64, 4, 1)] * 3), 99),
        ((2, 2, 24, 16), "sinks", Tiles(*[Tile(64, 64, 4, 1)] * 4), 1),
        ((1, 1, 16, 24), "chosen", Tiles(Tile(64, 64, 4, 1), Tile(64, 16, 4, 1), Tile(64, 32, 4, 1)), 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_results_and_gradients(triton_device, monkeypatch, heads, kind, tiles, piece):
    monkeypatch.setitem(BLOCK, "cpu", 64)
    monkeypatch.setattr(tree_tiles, "choose", lambda *_: tiles)
    monkeypatch.setattr(blocks, "SHORTEST_PIECE", piece)
    assert max(errors(torch.device(triton_device), torch.float32, *heads, kind)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (32, 4, 128, 128, "tree"),
        (28, 4, 128, 128, "window"),
        (8, 2, 128, 128, "chosen"),
        (16, 2, 256, 256, "after a prefix"),
        (16, 16, 256, 256, "chosen"),
        (16, 16, 192, 128, "tree"),
        (16, 8, 256, 256, "window"),
        (16, 2, 512, 512, "tree"),
        (64, 8, 64, 64, "sinks"),
        (6, 2, 48, 40, "tree"),
        (4, 2, 96, 32, "tree"),
        (4, 2, 16, 24, "chosen"),
    ],
    ids=lambda case: "-".join(map(str, case)),
)
@pytest.mark.parametrize("has_gluon", [True, False], ids=["usual", "plain"])
def test_the_gpus_own_tiles_in_bf16(case, has_gluon, monkeypatch):
    monkeypatch.setattr(tree_tiles, "IN_GLUON", tree_tiles.IN_GLUON if has_gluon else {})
    monkeypatch.setattr(tree_tiles, "choose", tree_tiles.choose.__wrapped__)
    assert max(errors(torch.device("cuda"), torch.bfloat16, *case)) < 8e-3
