"""Compiles the fused step's kernels at real sizes with no card, and prints what each needs as JSON.

usage: compile_kernels.py CAPABILITY [CASE...], such as 90 qwen3-30b
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nibble.model.architecture import Experts
from nibble.model.fused.kernels import activation, index, logits, lora, permutation
from nibble.model.fused.kernels.norm import AddAndNorm
from nibble.model.fused.kernels.rotation import NormAndRotate
from nibble.model.fused.kernels.tiles import Rank

TOKENS = 4096


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mlp(hidden, width, experts, rank, outer, dtype=torch.bfloat16):
    def factor(count, *shape):
        return empty(*[count] * bool(experts), *shape, dtype=torch.float32)

    x, order, mixing = empty(TOKENS, hidden, dtype=dtype), permutation.Permutation(), None
    if experts:
        order = permutation.sort(empty(TOKENS, 8, dtype=torch.int32), range(experts))
        mixing = empty(TOKENS, 8, dtype=torch.float32)
    outer_a, outer_b, size = factor(outer, rank, hidden), factor(outer, hidden, rank), Rank(rank, 1.0, True)
    inner = factor(experts, width, rank), factor(experts, width, rank), factor(experts, rank, width)
    rows, narrow = lora.spread(x, order, (outer_a, outer_a), True, size)
    lora.spread(x, order, (outer_b, None), False, size)
    gate = empty(len(rows), width, dtype=dtype)
    for due in (narrow, (None, None)):
        activation.activate(gate, gate, due, inner, mixing, order, size)
    activation.through_activation(gate, gate, gate, narrow[0], inner, mixing, order, size)
    permutation.combine(
        lora.add_expanded(rows, order, (narrow[0], None), (outer_b, None), False, size), order
    )
    permutation.combine(lora.add_expanded(rows, order, narrow, (outer_a, outer_a), True, size), order, x)
    for each, is_a, wide in (
        ([outer_a, outer_a], True, x),
        ([outer_b], False, x),
        ([inner[0]], False, gate),
        ([inner[2]], True, gate),
    ):
        lora.factor_gradients(each, is_a, wide, narrow[: len(each)], order, wide is x)


def the_rest(hidden, heads, size, start, normed, shape, vocabulary, dtype=torch.bfloat16):
    x, q = (empty(TOKENS, *sizes, dtype=dtype).requires_grad_() for sizes in ((hidden,), (heads, size)))
    turns, gains = empty(TOKENS, 1, (size - start) // 2, dtype=torch.complex64), empty(size, dtype=dtype)
    results = [AddAndNorm.apply(x, added, 1.0, x[0].detach(), 1e-6)[1] for added in (x, None)]
    results.append(NormAndRotate.apply(q, turns, gains if normed else None, 1e-6, not normed, start))
    sum(result.sum() for result in results).backward()
    chosen, mixing = empty(TOKENS, 8, dtype=torch.int32), empty(TOKENS, 8, dtype=torch.float32)
    permutation.logits_gradient(
        empty(TOKENS, shape.count, dtype=torch.float32), chosen, mixing, mixing, shape, dtype
    )
    for kernel in (logits.summarize, logits.to_gradient):
        kernel(empty(TOKENS, vocabulary, dtype=dtype), empty(TOKENS, dtype=torch.int64), 1.0, mixing)
    inputs = (empty(TOKENS, *sizes, dtype=dtype) for sizes in ((32, 128), (128,), (32,)))
    index.index_scores(*inputs, chosen, 0, 2048)


def without_lora(hidden, width):
    """Routed experts, and a shared one with a gate."""
    routed = permutation.sort(empty(TOKENS, 8, dtype=torch.int32), range(40))
    for order, mixing in (
        (routed, empty(TOKENS, 8, dtype=torch.float32)),
        (permutation.Permutation(), empty(TOKENS, 1)),
    ):
        rows, narrow = lora.spread(empty(TOKENS, hidden), order, (None, None), True, Rank())
        gate = empty(len(rows), width)
        activation.activate(gate, gate, narrow, [None] * 3, mixing, order, Rank())
        activation.through_activation(gate, gate, gate, None, [None] * 3, mixing, order, Rank())


SOFTMAX, SIGMOID = Experts(128, 8, 0, frozenset()), Experts(256, 8, 0, frozenset(), "sigmoid")
CASES = {
    "qwen3-30b": [
        partial(mlp, 2048, 768, 128, 16, 128),
        partial(the_rest, 2048, 32, 128, 0, True, SOFTMAX, 151936),
    ],
    "glm52": [
        partial(mlp, 6144, 1024, 64, 64, 1),
        partial(mlp, 6144, 512, 0, 64, 0),
        partial(the_rest, 6144, 16, 256, 192, False, SIGMOID, 38720),
    ],
    "rank 128": [partial(mlp, 2048, 768, 128, 128, 128)],
    "no lora": [partial(without_lora, 2048, 512)],
    "tiny": [
        partial(mlp, 64, 32, 6, 6, 6, torch.float32),
        partial(mlp, 64, 96, 0, 6, 0, torch.float32),
        partial(
            the_rest, 64, 4, 16, 8, True, Experts(8, 8, 0, frozenset(), normalized=False), 320, torch.float32
        ),
    ],
}


def needs_of(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    # Products that are left running while their registers are filled again have given wrong values.
    running = re.findall(r"warp_group_dot_wait.*pendings = [1-9]", kernel.asm["ttgir"])
    in_registers = re.findall(r"ttng\.warp_group_dot .*: tensor<", kernel.asm["ttgir"])
    found = {"name": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "stack": stack}
    return found | {"overlaps_registers": bool(running and in_registers)}


if __name__ == "__main__":
    target, run = GPUTarget("cuda", int(sys.argv[1]), 32), triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )

    def compile_only(kernel, *arguments, warmup, **options):
        print(json.dumps({"case": case} | needs_of(run(kernel, *arguments, warmup=True, **options))))

    triton.JITFunction.run = compile_only
    for case in sys.argv[2:] or CASES:
        for part in CASES[case]:
            part()
