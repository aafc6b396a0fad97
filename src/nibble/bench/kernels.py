"""The NVFP4 products beside bf16 `torch._grouped_mm`, dequantize-then-multiply and humming-kernels."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nibble.errors import Refusal
from nibble.nvfp4 import dequantize, quantize
from nibble.nvfp4.gpus import capability
from nibble.nvfp4.grouped import grouped_matmul
from nibble.nvfp4.layers import PackedLayer, packed_layer, resolve_backend
from nibble.system.progress import progress
from nibble.system.provenance import provenance

ROUTINGS = ("even", "skewed")
LORA_RANK = 64
ROUNDS = 9
SAMPLE_MS = 5.0
TOKENS = (1, 4, 16, 64, 256, 1024)

MIXTURES = ((64, 2048, 6144), (128, 768, 2048))
"""Experts, their width and the model's: a quarter of GLM-5.2's, and Qwen3-30B-A3B's."""

Row = dict[str, Any]
Call = Callable[[], Any]


def measure(mixtures: Sequence[tuple[int, int, int]], tokens: Sequence[int]) -> dict[str, Any]:
    if min(tokens) < 1 or any(min(sizes) < 1 or sizes[1] % 16 or sizes[2] % 16 for sizes in mixtures):
        raise Refusal("sizes must be positive, and 16 must divide --width and --hidden")
    if not torch.cuda.is_available() or capability(torch.device("cuda")) < (8, 0):
        raise Refusal("the kernels' benchmark needs a CUDA GPU of compute capability 8.0 or more")
    resolve_backend("triton", "cuda")
    torch.manual_seed(0)
    codec, products, layers = [], [], []
    # A CUDA graph cannot be captured on the default stream.
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        progress("kernels", 10 * len(tokens) * len(mixtures)) as advance,
    ):
        for experts, width, hidden in mixtures:
            for shape in ((experts, width, hidden), (experts, hidden, width)):
                codec.append(_codec(shape))
                for row in _products(shape, tokens):
                    products.append(row)
                    advance()
            for row in _layers(experts, width, hidden, tokens):
                layers.append({"shape": [experts, width, hidden], **row})
                advance()
    humming = metadata.version("humming-kernels") if find_spec("humming") else None
    settings: Row = {"experts": mixtures[0][0], "width": mixtures[0][1], "hidden": mixtures[0][2]}
    settings |= {"rounds": ROUNDS, "lora_rank": LORA_RANK, "humming": humming}
    results = {"codec": codec, "products": products, "layers": layers}
    return {"format_version": 1, **provenance(), "settings": settings, **results}


def route(experts: int, tokens_an_expert: int, routing: str) -> Tensor:
    """Where the groups end. Skewed routing draws each token's expert by log-normal shares, sigma 1."""
    if routing == "even":
        return torch.arange(1, experts + 1, dtype=torch.int32) * tokens_an_expert
    generator = torch.Generator().manual_seed(0)
    shares = torch.randn(experts, generator=generator).exp()
    chosen = torch.multinomial(shares, experts * tokens_an_expert, replacement=True, generator=generator)
    return chosen.bincount(minlength=experts).cumsum(0).int()


def time_calls(calls: dict[str, Call]) -> dict[str, list[float]]:
    """Milliseconds a call in each round. The calls take turns, as a GPU slows down when it gets hot.

    Each is replayed as a CUDA graph, which leaves out the host's time and fails if a call waits for the GPU.
    """
    graphs, repeats = {}, {}
    for name, call in calls.items():
        call()
        graphs[name] = graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        call()
        graph.capture_end()
        graph.replay()
        repeats[name] = max(2, round(SAMPLE_MS / _replay(graph, 1)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(calls), len(calls)):
            samples[name].append(_replay(graphs[name], repeats[name]))
    del graph, graphs
    torch.cuda.empty_cache()
    return samples


def _replay(graph: torch.cuda.CUDAGraph, repeats: int) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / repeats


def _timed(calls: dict[str, Call]) -> Row:
    samples = time_calls(calls)
    return {
        "ms": {name: round(statistics.median(times), 4) for name, times in samples.items()},
        "range_ms": {name: [round(min(times), 4), round(max(times), 4)] for name, times in samples.items()},
    }


def _compared(calls: dict[str, Call]) -> Row:
    """The times, and how far the packed result is from bf16's on the same values."""
    ours, theirs = calls["packed"]().float(), calls["bf16"]().float()
    error = ((ours - theirs).norm() / theirs.norm()).item()
    del ours, theirs
    row = _timed(calls)
    return {**row, "ratio": round(row["ms"]["packed"] / row["ms"]["bf16"], 3), "error": round(error, 5)}


def _normal(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=deviation)


def _layer(*shape: int) -> PackedLayer:
    return packed_layer(quantize(_normal(*shape, deviation=0.02)), "triton")


def _codec(shape: tuple[int, int, int]) -> Row:
    weight = _normal(*shape, deviation=0.02)
    calls: dict[str, Call] = {
        "quantize": partial(quantize, weight),
        "dequantize": partial(dequantize, quantize(weight)),
        "copy": weight.clone,
    }
    return {"shape": list(shape), **_timed(calls)}


def _products(shape: tuple[int, int, int], tokens: Sequence[int]) -> Iterator[Row]:
    layer = _layer(*shape)
    dense = layer.dequantize(torch.bfloat16)
    humming = _humming(layer) if find_spec("humming") else None

    def bf16(x: Tensor, ends: Tensor, forward: bool, weight: Tensor | None) -> Tensor:
        weight = layer.dequantize(torch.bfloat16) if weight is None else weight
        return torch._grouped_mm(x, weight.mT if forward else weight, ends)

    for routing, forward, count in product(ROUTINGS, (True, False), tokens):
        ends = route(shape[0], count, routing).cuda()
        x = _normal(shape[0] * count, shape[2] if forward else shape[1])
        calls: dict[str, Call] = {
            "bf16": partial(bf16, x, ends, forward, dense),
            "dequantize_then_multiply": partial(bf16, x, ends, forward, None),
            "packed": partial(layer.output if forward else layer.input_gradient, x, ends),
        }
        if humming and forward:  # It has no other pass.
            calls["humming"] = partial(humming, x, expert_layout=F.pad(ends.long(), (1, 0)))
            torch.testing.assert_close(
                calls["humming"]().float().norm(dim=1), calls["bf16"]().float().norm(dim=1), rtol=0.01, atol=0
            )
        case = {"shape": list(shape), "pass": "forward" if forward else "input gradient", "routing": routing}
        yield {**case, "tokens": count, **_compared(calls)}


def _humming(layer: PackedLayer) -> Callable[..., Tensor]:
    """A back end of vLLM. It rearranges the weights into a copy of its own, which backward could not read."""
    from humming.layer import HummingLayer

    (experts, rows, columns), packed = layer.shape, layer.rowwise.packed
    options = {
        "torch_dtype": torch.bfloat16,
        "weight_config": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    }
    peer = HummingLayer(shape_n=rows, shape_k=columns, num_experts=experts, **options).cuda()
    scales = packed.block_scales.view(torch.float8_e4m3fn)
    peer.load_from_tensors(
        {"weight": packed.codes, "weight_scale": scales, "weight_scale_2": packed.tensor_scale}
    )
    peer.transform()
    return partial(peer, compute_config={"gemm_type": "grouped_contiguous"})


def _layers(experts: int, width: int, hidden: int, tokens: Sequence[int]) -> Iterator[Row]:
    """Forward and backward through gate, up and down, each with a LoRA for every expert."""
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    packed = [_layer(experts, *shape) for shape in shapes]
    dense = [layer.dequantize(torch.bfloat16) for layer in packed]
    bases: dict[str, list[Any]] = {
        "bf16": [lambda x, ends, weight=weight: grouped_matmul(x, weight, ends) for weight in dense],
        "packed": packed,
    }
    lora_a = [_normal(experts, LORA_RANK, shape[1], deviation=0.02).requires_grad_() for shape in shapes]
    lora_b = [_normal(experts, shape[0], LORA_RANK, deviation=0.02).requires_grad_() for shape in shapes]

    def step(base: list[Any], x: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
        def project(i: int, x: Tensor) -> Tensor:
            return base[i](x, ends) + grouped_matmul(grouped_matmul(x, lora_a[i], ends), lora_b[i], ends)

        y = project(2, F.silu(project(0, x)) * project(1, x))
        return torch.autograd.grad(y, [x, *lora_a, *lora_b], grad)[0]

    for routing, count in product(ROUTINGS, tokens):
        x, grad = _normal(experts * count, hidden).requires_grad_(), _normal(experts * count, hidden)
        ends = route(experts, count, routing).cuda()
        calls: dict[str, Call] = {name: partial(step, base, x, grad, ends) for name, base in bases.items()}
        yield {"routing": routing, "tokens": count, **_compared(calls)}


def table(record: dict[str, Any]) -> str:
    lines = [f"{record['hardware']['gpu']}, median milliseconds", ""]
    lines.append(
        f"{'weight':17} pass           routing tokens    bf16 dequant+mm humming   NVFP4 ratio   error"
    )
    for row in record["products"]:
        ms = row["ms"]
        humming = f"{ms['humming']:.3f}" if "humming" in ms else "-"
        lines.append(
            f"{_size(row):17} {row['pass']:14} {row['routing']:7} {row['tokens']:6} {ms['bf16']:7.3f} "
            f"{ms['dequantize_then_multiply']:10.3f} {humming:>7} {ms['packed']:7.3f} {row['ratio']:5.2f} "
            f"{row['error']:7.4f}"
        )
    lines += [
        "",
        f"A whole layer of experts with LoRA of rank {record['settings']['lora_rank']}, both passes",
    ]
    lines.append(f"{'weight':17} routing tokens    bf16   NVFP4 ratio   error")
    lines += [
        f"{_size(row):17} {row['routing']:7} {row['tokens']:6} {row['ms']['bf16']:7.3f} "
        f"{row['ms']['packed']:7.3f} "
        f"{row['ratio']:5.2f} {row['error']:7.4f}"
        for row in record["layers"]
    ]
    lines += ["", f"{'weight':17} quantize dequantize bf16 copy"]
    for row in record["codec"]:
        ms = row["ms"]
        lines.append(f"{_size(row):17} {ms['quantize']:8.3f} {ms['dequantize']:10.3f} {ms['copy']:9.3f}")
    return "\n".join(lines)


def _size(row: dict[str, Any]) -> str:
    return " x ".join(map(str, row["shape"]))
