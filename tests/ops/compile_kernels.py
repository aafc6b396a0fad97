"""Compiles nibble's kernels at real sizes with no GPU, and prints what each needs as JSON.

usage: compile_kernels.py GPU:CASE..., such as sm90:qwen3-30b. With none, it lists the cases.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from compile_targets import GPUS, needs_of, usage_of

from nibble.nvfp4 import Packed, gpus
from nibble.nvfp4.factors import Factors
from nibble.nvfp4.kernels import codec, dispatch, few_rows, hopper_check, portable, schedule
from nibble.ops.add_norm import fused as add_norm
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend import fused as over_tree
from nibble.ops.attend import index, paged, paged_pools, paged_tiles
from nibble.ops.attend.blocks import Visits
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.sizes import BLOCK, CacheLayout
from nibble.ops.copies import fused as copies
from nibble.ops.experts import activation, decoding_kernels, fetch, lora, permutation
from nibble.ops.experts.reference import GEGLU, SWIGLU, Activation
from nibble.ops.experts.tiles import Rank
from nibble.ops.gated_norm.fused import gated_norm
from nibble.ops.linear import unpacked
from nibble.ops.recur import chunks, convolution
from nibble.ops.recur import decoding as recurrent
from nibble.ops.recur import prefill as long_runs
from nibble.ops.rope import decoding as rows
from nibble.ops.rope.fused import rope
from nibble.ops.route import fused as routing
from nibble.ops.route.reference import Routing
from nibble.ops.sample import fused as sampled
from nibble.ops.score import cutoff, logits
from nibble.ops.sinkhorn.fused import sinkhorn

TOKENS = 4096
seen = set()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mlp(hidden, width, experts, rank, outer, dtype=torch.bfloat16, gating=SWIGLU, has_biases=False):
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
    biases = [empty(experts, width, dtype=dtype) if has_biases else None] * 2
    for due in (narrow, (None, None)):
        activation.activate(gate, gate, due, inner, mixing, order, size, gating, biases)
    activation.through_activation(gate, gate, gate, narrow[0], inner, mixing, order, size, gating)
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


def the_rest(hidden, heads, size, start, normed, shape, vocabulary, dtype=torch.bfloat16, cap=0.0):
    x, q = (empty(TOKENS, *sizes, dtype=dtype).requires_grad_() for sizes in ((hidden,), (heads, size)))
    turns, gains = empty(TOKENS, 1, (size - start) // 2, dtype=torch.complex64), empty(size, dtype=dtype)
    results = [add_norm.add_norm(x, added, 1.0, Norm.of(x[0].detach(), 1e-6))[1] for added in (x, None)]
    results += rope([q], turns, not normed, [Norm.of(gains, 1e-6)] * normed, start)
    sum(result.sum() for result in results).backward()
    chosen, mixing = empty(TOKENS, 8, dtype=torch.int32), empty(TOKENS, 8, dtype=torch.float32)
    routing.logits_gradient(
        empty(TOKENS, shape.count, dtype=torch.float32), chosen, mixing, mixing, shape, dtype
    )
    for kernel in (logits.summarize, logits.to_gradient):
        kernel(empty(TOKENS, vocabulary, dtype=dtype), empty(TOKENS, dtype=torch.int64), 1.0, mixing, cap)
    inputs = (empty(TOKENS, *sizes, dtype=dtype) for sizes in ((32, 128), (128,), (32,)))
    index.index_scores(*inputs, chosen, 0, 2048)


def options(hidden=2880):
    """Truncation, grouped and given routes, and decoding with a LoRA on attention, at an odd width."""
    x, floats = empty(32, hidden), partial(empty, 32, dtype=torch.float32)
    cutoff.lowest_kept(values := empty(32, 151936), floats(4), cap=30.0)
    for kernel in (logits.summarize, logits.to_gradient):
        kernel(values, empty(32, dtype=torch.int64), 1.0, floats(4), 0.0, floats(2))
    for given in (None, empty(32, 8, dtype=torch.int64)):
        routing.choose(floats(256), empty(256, dtype=torch.float32), None, GROUPED, given)
    weights = [empty(size, hidden) for size in (4096, 512, 512)]
    for rank in (8, 256):
        loras = [Factors(empty(rank, hidden), empty(len(weight), rank), 1.0) for weight in weights]
        unpacked.multiply(x, weights, loras=[loras[0], None, loras[2]])


def without_lora(hidden, width):
    """Routed experts, and a shared one with a gate."""
    routed = permutation.sort(empty(TOKENS, 8, dtype=torch.int32), range(40))
    for order, mixing in (
        (routed, empty(TOKENS, 8, dtype=torch.float32)),
        (permutation.Permutation(), empty(TOKENS, 1)),
    ):
        rows, narrow = lora.spread(empty(TOKENS, hidden), order, (None, None), True, Rank())
        gate = empty(len(rows), width)
        activation.activate(gate, gate, narrow, [None] * 3, mixing, order, Rank(), SWIGLU)
        activation.through_activation(gate, gate, gate, None, [None] * 3, mixing, order, Rank(), SWIGLU)


def copies_and_no_gate(hidden=2560, width=1856, dtype=torch.bfloat16):
    """Qwen4's stream, and Nemotron's experts and scan."""
    x, added, shares = (
        empty(TOKENS, *sizes, dtype=dtype).requires_grad_() for sizes in ((4, hidden), (hidden,), (4,))
    )
    gains = empty(4, hidden, dtype=torch.float32)
    normed = [copies.add_norm(x, *more, gains, 1e-6)[1] for more in ((added, shares), (None, None))]
    copies.mix(*normed).sum().backward()
    order, up = permutation.sort(empty(TOKENS, 6, dtype=torch.int32), range(128)), empty(6 * TOKENS, width)
    narrow, mixing = empty(len(up), 8), empty(TOKENS, 6, dtype=torch.float32)
    factors = empty(128, width, 8, dtype=torch.float32), None, empty(128, 8, width, dtype=torch.float32)
    activation.activate(up, None, (narrow, None), factors, mixing, order, Rank(8), SWIGLU)
    activation.through_activation(up, None, up, narrow, factors, mixing, order, Rank(8), SWIGLU)
    keys, address, places = empty(32, 8, 128), empty(1, dtype=torch.int64), empty(3, 32, dtype=torch.int64)
    recurrent.recur(keys, keys, empty(32, 64, 64), empty(32, 64, dtype=torch.float32), None, address, places)
    recurrent.convolve(empty(32, 4 * hidden), empty(4 * hidden, 10, dtype=torch.float32), address, places)
    weight, ends = packed(128, width, 2688), empty(128, dtype=torch.int32)
    lora, order = Factors(empty(1, 8, 2688), empty(128, width, 8), 1.0), empty(192, dtype=torch.int32)
    few_rows.multiply(empty(32, 2688), [weight], ends, few_rows.choose(1.5, weight), [lora], order, gather=6)


def packed(*shape):
    codes, scales = (empty(*shape[:-1], shape[-1] // each, dtype=torch.uint8) for each in (2, 16))
    return Packed(codes, scales, empty(*shape[:-2], dtype=torch.float32)).aligned()


def products(hidden, width, experts, loads):
    """The frozen products both ways, at each of these tokens an expert, as `dispatch` chooses them."""
    weight, ends = packed(experts, width, hidden), empty(experts, dtype=torch.int32)
    for load in loads:
        for size, transpose in ((hidden, True), (width, False)):
            dispatch.multiply(empty(load * experts, size), weight, ends, transpose)


def gate_and_up(hidden, width, experts, rank):
    """In one launch with their LoRA on Hopper, and elsewhere one by one."""
    ends = empty(experts, dtype=torch.int32)
    tokens, weights = 256 * experts, [packed(experts, width, hidden)] * 2
    for x, size, transpose in (
        (empty(tokens, hidden), width, True),
        (empty(2, tokens, width), hidden, False),
    ):
        factor = empty(experts, *((size, rank) if transpose else (rank, size)), dtype=torch.float32)
        updates = [(empty(tokens, rank), factor)] * 2
        if dispatch.multiply_at_once(x, weights, ends, transpose, updates) is None:
            dispatch.multiply(x if transpose else x[0], weights[0], ends, transpose)


def odd_widths(hidden, width, experts):
    """A down projection whose rows of scales are padded, in training and in decoding."""
    products(width, hidden, experts, (4, 256))
    codec.dequantize(weight := packed(hidden, width))
    few_rows.multiply(empty(16, width), [weight], None, few_rows.choose(16, weight))


def decoding(hidden, width, experts, rank, batch, heads, layout, is_gpt_oss=False):
    """The kernels with a matrix product, which are those that need shared memory."""
    x, numbers, address = empty(batch, hidden), empty(batch, dtype=torch.int64), empty(1, dtype=torch.int64)
    slots = empty(batch, 8192, dtype=torch.int32)
    sinks = empty(heads, dtype=torch.float32) if is_gpt_oss else None
    paged.attend(empty(batch, heads, layout.key_size), address, layout, slots, numbers, numbers, 0.1, sinks)
    unpacked.multiply(x, [empty(size, hidden) for size in (4096, 512, 512)])
    unpacked.multiply(x, [empty(experts, hidden)], torch.float32)
    order, ends = (empty(size, dtype=torch.int32) for size in (8 * batch, experts))
    factors = Factors(empty(experts, rank, hidden), empty(experts, width, rank), 1.0)
    weight = packed(experts, width, hidden)
    tiling = few_rows.choose(len(order) / experts, weight)
    biases = [empty(experts, width)] * 2 * is_gpt_oss
    last, back = (
        packed(experts, hidden, width),
        Factors(empty(experts, rank, width), empty(1, hidden, rank), 1.0),
    )
    down = few_rows.Down(last, few_rows.choose(len(order) / experts, last), back, None, order)
    few_rows.multiply(x, [weight] * 2, ends, tiling, [factors] * 2, order, 8, biases=biases, down=down)
    weight, factors = packed(hidden, width), Factors(empty(rank, width), empty(hidden, rank), 1.0)
    few_rows.multiply(empty(batch, width), [weight], None, few_rows.choose(batch, weight), [factors])


def prefill(heads, layout, has_window=False, dtype=torch.bfloat16):
    """Tiled attention, for the rows of a prompt and for groups' prefixes."""
    numbers, address = empty(TOKENS, dtype=torch.int64), empty(1, dtype=torch.int64)
    slots, tiled = empty(64, 8192, dtype=torch.int32), empty(4, TOKENS, dtype=torch.int32)
    q, out = (empty(TOKENS, heads, size, dtype=dtype) for size in (layout.key_size, layout.value_size))
    sinks, starts = (empty(heads, dtype=torch.float32), tiled[0]) if has_window else (None, None)
    if layout.is_fp8 and gpu.capability < (8, 9):  # The engine refuses it.
        layout = layout._replace(is_fp8=False)
    paged.write(address, numbers, q[:, 0], out[:, 0], fp8=layout.is_fp8)
    paged_tiles.prefill(q, address, layout, slots, tiled[1], numbers, 0.1, sinks, starts, out)
    paged.attend(q[:64], address, layout, slots, numbers, numbers, 0.1, sinks, None, tiled[0], tiled[2:])


def expanded_latents(heads=16):
    numbers, layout = empty(TOKENS, dtype=torch.int64), CacheLayout(heads, 192, 128, heads * 192)
    slots = empty(1, TOKENS, dtype=torch.int32)
    paged_tiles.part(empty(TOKENS, heads, 192), numbers, layout, slots, numbers, numbers, 0.1)


def recurrences_in_chunks(dtype=torch.bfloat16):
    address, runs = empty(1, dtype=torch.int64), empty(3, TOKENS, dtype=torch.int64)
    keys, values = (empty(TOKENS, heads, 128, dtype=dtype) for heads in (16, 32))
    floats = empty(TOKENS, 32, dtype=torch.float32)
    for rates in (floats, None):
        long_runs.recur(keys, keys, values, floats, rates, address, runs, runs[0], values)


def wide_heads(batch=64):
    numbers, address = empty(batch, dtype=torch.int64), empty(1, dtype=torch.int64)
    slots, heads = empty(batch, 8192, dtype=torch.int32), empty(batch, 16, 512)
    paged.attend(heads, address, CacheLayout(2, 512, 512, 1024), slots, numbers, numbers, 1.0)
    rows.rope(
        [heads] * 2, empty(batch, 1, 256, dtype=torch.complex64), False, [Norm.of(empty(512), 1e-6)] * 2
    )


def small_kernels(batch=32, hidden=2048):
    """The rest of decoding, a delta net's, the codec, and the gradient of an eager step's LoRA."""
    x, numbers, address = empty(batch, hidden), empty(batch, dtype=torch.int64), empty(1, dtype=torch.int64)
    heads, floats = empty(batch, 32, 128), partial(empty, batch, dtype=torch.float32)
    add_norm.of_few_rows(x, x, 1.0, Norm.of(x[0], 1e-6))
    gated_norm(
        heads.clone().requires_grad_(), heads.flatten(1), Norm.of(empty(128), 1e-6), False
    ).sum().backward()
    routing.choose(floats(128), None, None, SOFTMAX)
    rows.rope([heads] * 2, empty(batch, 1, 64, dtype=torch.complex64), False, [Norm.of(empty(128), 1e-6)] * 2)
    chosen, mixing = routing.choose(floats(128), None, empty(batch, dtype=torch.bool), SOFTMAX)
    decoding_kernels.sort(chosen, range(128))
    fetch.fetch(packed(batch, 768, hidden).codes, numbers, empty(batch, dtype=torch.bool))
    decoding_kernels.combine(empty(8 * batch, hidden), chosen, mixing, range(128))
    paged.write(address, numbers, x, x)
    rotation = empty(batch, 1, 64, dtype=torch.complex64), False, [Norm.of(empty(128), 1e-6)] * 2
    rows.rope_into_cache(
        heads, heads[:, :4], heads[:, :4], *rotation, address, numbers, gpu.capability >= (8, 9)
    )
    paged.index_scores(heads, floats(32), address, empty(batch, 8192, dtype=torch.int32), numbers, numbers)
    runs = empty(batch, 1187, 128)
    sampled.choose(runs, *sampled.summarize(runs, floats()), empty(batch, dtype=torch.float64), floats())
    places = empty(3, batch, dtype=torch.int64)
    recurrent.convolve(empty(batch, 8192), empty(8192, 4), address, places)
    recurrent.recur(heads[:, :16], heads[:, :16], heads, floats(32), floats(32), address, places)
    convolution._summed(empty(TOKENS, 8192), empty(4, 8192), convolution.Links(numbers, numbers, numbers))
    codec.dequantize(codec.quantize(empty(768, hidden), empty(dtype=torch.float32)))
    portable.weight_gradient(empty(TOKENS, 768), empty(TOKENS, 16), empty(128, dtype=torch.int32))


def delta_rule():
    layout = chunks.lay_out([([range(TOKENS)], [0])], torch.device("meta"))
    q, k, v = empty(TOKENS, 64, 128).requires_grad_().split((16, 16, 32), 1)
    rates = empty(TOKENS, 32, dtype=torch.float32), empty(TOKENS, 32)
    chunks.DeltaRule.apply(layout, None, q, k, v, *rates)[0].sum().backward()


def pools_and_channels(batch=32):
    numbers, address = empty(batch, dtype=torch.int64), empty(1, dtype=torch.int64)
    rows, floats = (
        (empty(batch, 8192, dtype=torch.int32), numbers, numbers),
        partial(empty, dtype=torch.float32),
    )
    for pooling, bias in (
        (Pooling(4), None),
        (Pooling(4, True), floats(4, 1024)),
        (Pooling(128), floats(128, 512)),
    ):
        paged_pools.pooled(address, *rows, pooling, bias, 512, torch.bfloat16)
    q, layout = empty(batch, 64, 512), CacheLayout(1, 512, 512)
    paged_pools.write(address, numbers, numbers, q[:, 0], 4, 4)
    paged.attend(q, address, layout, *rows, 0.1, floats(64), (address, *rows))
    heads, runs = empty(batch, 64, 128), empty(3, batch, dtype=torch.int64)
    recurrent.recur(heads, heads, heads, floats(batch, 64, 128), floats(batch, 64), address, runs)
    sinkhorn(floats(batch, 4, 4), 20, 1e-6)
    sinkhorn(floats(TOKENS, 4, 4).requires_grad_(), 20, 1e-6).sum().backward()


def deepseek_v4(batch=32):
    """Its scores, and heads of 512 that are normed whole and rotate at their end."""
    shape, scores = Routing(256, 6, scoring="sqrtsoftplus"), empty(batch, 256, dtype=torch.float32)
    chosen, mixing = routing.choose(scores, scores[0], None, shape)
    routing.choose(scores, None, None, shape, chosen)
    routing.logits_gradient(scores, chosen, mixing, mixing, shape, torch.bfloat16)
    norms = [Norm.of(empty(512), 1e-6)] * 2
    heads, angles = (
        [empty(batch, n, 512).requires_grad_() for n in (64, 1)],
        empty(batch, 1, 32, dtype=torch.complex64),
    )
    rows.rope(heads, angles, True, norms, 448)
    sum(x.sum() for x in rope(heads, angles, True, norms, 448)).backward()


SOFTMAX, SIGMOID = Routing(128, 8), Routing(256, 8, scoring="sigmoid")
GROUPED = Routing(256, 8, scoring="sigmoid", groups=8, groups_chosen=4)


def attention(heads, key_heads, key_size, value_size, kind, dtype=torch.bfloat16):
    sizes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
    q, k, v = (empty(TOKENS, *size, dtype=dtype).requires_grad_() for size in sizes)
    numbers = empty(TOKENS, dtype=torch.int32)
    mask = over_tree.TreeMask(
        Visits(numbers, numbers, empty(1, 3, dtype=torch.int32), 40),
        numbers,
        numbers,
        numbers if kind in ("window", "sinks") else None,
    )
    chosen = empty(TOKENS, TOKENS // 8, dtype=torch.uint8) if kind == "chosen" else None
    sinks = empty(heads, dtype=torch.float32) if kind == "sinks" else None
    over_tree.attend(q, k, v, mask, chosen, 0.1, sinks).sum().backward()


BLOCK["meta"] = BLOCK["cuda"]
ATTENTION = {
    "qwen3-30b": (32, 4, 128, 128, "tree"),
    "qwen2": (28, 4, 128, 128, "window"),
    "glm52": (16, 16, 256, 256, "chosen"),
    "deepseek": (16, 16, 192, 128, "chosen"),
    "qwen3.5": (16, 2, 256, 256, "tree"),
    "gemma4": (16, 2, 512, 512, "tree"),
    "gemma4, window": (16, 8, 256, 256, "window"),
    "gpt-oss": (64, 8, 64, 64, "sinks"),
    "qwen3.5, fp32": (16, 2, 256, 256, "tree", torch.float32),
    "tiny": (4, 4, 16, 24, "chosen", torch.float32),
}
CASES = {
    **{f"attention {name}": [partial(attention, *sizes)] for name, sizes in ATTENTION.items()},
    "qwen3-30b": [
        partial(mlp, 2048, 768, 128, 16, 128),
        partial(the_rest, 2048, 32, 128, 0, True, SOFTMAX, 151936),
    ],
    "glm52": [
        partial(mlp, 6144, 1024, 64, 64, 1),
        partial(mlp, 6144, 512, 0, 64, 0),
        partial(the_rest, 6144, 16, 256, 192, False, SIGMOID, 38720),
    ],
    "gpt-oss": [partial(mlp, 2880, 2880, 32, 16, 32, gating=Activation(1.702, 0, 7.0, 1.0), has_biases=True)],
    "gemma4": [
        partial(mlp, 2816, 704, 128, 16, 128, gating=GEGLU),
        partial(the_rest, 2816, 16, 512, 0, True, SOFTMAX, 262144, cap=30.0),
    ],
    "decoding gemma4": [wide_heads],
    "rank 128": [partial(mlp, 2048, 768, 128, 128, 128)],
    "rank 512": [partial(mlp, 2048, 768, 128, 512, 128)],
    "options": [options],
    "no lora": [partial(without_lora, 2048, 512)],
    "products": [partial(products, 2048, 768, 128, (16, 64, 128, 256))],
    "odd widths": [partial(odd_widths, 2816, 704, 128)],
    "hopper": [
        partial(products, 2048, 768, 128, (20,)),
        partial(gate_and_up, 2048, 768, 128, 16),
    ],
    "gate and up": [partial(gate_and_up, 2048, 768, 128, 16)],
    "decoding qwen3-30b": [partial(decoding, 2048, 768, 128, 16, 32, 32, CacheLayout(4, 128, 128, 512))],
    "decoding qwen3.5": [partial(decoding, 2048, 512, 256, 8, 16, 16, CacheLayout(2, 256, 256, 512))],
    "decoding glm52": [partial(decoding, 6144, 1024, 64, 64, 16, 16, CacheLayout(1, 576, 512))],
    "decoding gpt-oss": [partial(decoding, 2880, 2880, 32, 16, 16, 64, CacheLayout(8, 64, 64, 512), True)],
    "delta rule": [delta_rule],
    "prefill qwen3-30b": [partial(prefill, 32, CacheLayout(4, 128, 128, 512))],
    "prefill qwen3.5": [partial(prefill, 16, CacheLayout(2, 256, 256, 512)), recurrences_in_chunks],
    "prefill latent": [partial(prefill, 16, CacheLayout(1, 576, 512)), expanded_latents],
    "prefill gpt-oss": [partial(prefill, 64, CacheLayout(8, 64, 64, 512), True)],
    "prefill gemma4": [partial(prefill, 16, CacheLayout(2, 512, 512, 1024))],
    "prefill fp8": [partial(prefill, 32, CacheLayout(4, 128, 128, 512, is_fp8=True))],
    "prefill fp32": [
        partial(prefill, 32, CacheLayout(4, 128, 128, 512), dtype=torch.float32),
        partial(recurrences_in_chunks, torch.float32),
    ],
    "pools and channels": [pools_and_channels],
    "copies and no gate": [copies_and_no_gate],
    "deepseek-v4": [deepseek_v4],
    "small kernels": [small_kernels],
    "tiny": [
        partial(mlp, 64, 32, 6, 6, 6, torch.float32),
        partial(mlp, 64, 96, 0, 6, 0, torch.float32, Activation(1.7, 0.1, 7.0, 1.0)),
        partial(the_rest, 64, 4, 16, 8, True, Routing(8, 8, normalized=False), 320, torch.float32),
    ],
}


def compile_triton(kernel, *arguments, warmup, **options):
    if (compiled := run(kernel, *arguments, warmup=True, **options)).hash + job not in seen:
        seen.add(compiled.hash + job)
        print(json.dumps({"job": job} | needs_of(compiled)))


def compile_cuda(_, tiling, **macros):
    needs = usage_of(few_rows.compile_for(gpu.capability, tiling, **macros))
    needs["shared"] += tiling.shared_bytes
    print(json.dumps({"job": job, "name": "few_rows.cu"} | needs))
    return SimpleNamespace(launch=lambda *_: None)


def pretend(function, stand_in):
    """In each module that has imported it."""
    for module in [module for name, module in sys.modules.items() if name.startswith("nibble.")]:
        if vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, stand_in)


if __name__ == "__main__":
    if not sys.argv[1:]:
        print(json.dumps(list(CASES)))
    pretend(gpus.capability, lambda _: gpu.capability)
    pretend(schedule.multiprocessors, lambda _: gpu.multiprocessors)
    pretend(dispatch.runs_hopper_kernel, lambda _: gpu.capability == (9, 0))
    hopper_check.passes = lambda *_: True
    torch.cuda.set_device = lambda _: None
    # Triton keeps a compiler and its kernels for each device, so each GPU passes for another.
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.target.arch, get_current_target=lambda: gpu.target
    )
    driver.get_current_stream = int
    triton.runtime.driver.set_active(driver)
    run, triton.JITFunction.run, few_rows._kernel = triton.JITFunction.run, compile_triton, compile_cuda
    for job in sys.argv[1:]:
        name, case = job.split(":")
        gpu = GPUS[name]
        for part in CASES[case]:
            part()
