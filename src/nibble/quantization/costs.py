"""The time and memory that a way of rounding will take, known before it starts.

Calibration is judged by recorded rates and by the size of the machine, and never by its present load, so that
the same command chooses the same way when it resumes. A test holds the rates to their records.
"""

import math
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import psutil
import torch

from nibble.checkpoint.names import is_linear, layer_of
from nibble.checkpoint.rewrite import CPU_BAND, GPU_BAND, Rewrite, as_float
from nibble.checkpoint.rounding import Rounding
from nibble.model.architecture import EMBEDDING, Architecture

TOKENS = 16384
TOKENS_AN_EXPERT = 2048
TOKENS_AN_INPUT, AMPLE_TOKENS = 12, 65536  # Experts gain from more, but a layer's rows are all kept.
BYTES_A_BATCH_VALUE = 16  # Error feedback holds four arrays of fp32.
H100_PROCESSORS = 132
WITHOUT_BF16 = 1.7  # A CPU that cannot multiply bf16 takes so much longer.


class Rates(NamedTuple):
    """Seconds, each for one weight."""

    rounding: float
    reading: float
    """For each token that passes through it."""
    writing: float
    """For each token that is sampled."""


ONE_THREAD = Rates(7e-7, 1e-11, 3.5e-11)
H100 = Rates(1.3e-8, 1e-14, 1e-13)


def default_tokens(architecture: Architecture) -> int:
    if not (experts := architecture.experts):
        return TOKENS
    ample = min(TOKENS_AN_INPUT * architecture.hidden * experts.count // experts.topk, AMPLE_TOKENS)
    return max(TOKENS, ample, TOKENS_AN_EXPERT * experts.count // experts.topk)


def calibration_seconds(
    architecture: Architecture, rounded: int, tokens: int, writes: bool, rates: Rates
) -> float:
    """`rounded` counts weights. If the model `writes` its text, that is sampled first."""
    topk = architecture.experts.topk if architecture.experts else 0
    active = architecture.vocabulary * architecture.hidden + sum(
        math.prod(weight.shape) * (topk if weight.experts else 1)
        for name, weight in architecture.weights.items()
        if layer_of(name) is not None
    )
    return rounded * rates.rounding + tokens * active * (rates.reading + writes * rates.writing)


def rates_here() -> Rates:
    if torch.cuda.is_available():
        slower = H100_PROCESSORS / torch.cuda.get_device_properties(0).multi_processor_count
        return Rates(*(rate * slower for rate in H100))
    # Much of the work is small operations, which gain little from threads.
    slower = (1 if multiplies_bf16() else WITHOUT_BF16) / math.sqrt(torch.get_num_threads())
    return Rates(*(rate * slower for rate in ONE_THREAD))


def calibration_bytes(
    architecture: Architecture, heard: Collection[str], tokens: int, itemsize: int, batch: int
) -> int:
    """A layer with the inputs of its `heard` matrices, the embedding, the head, and a `batch` of values."""
    layers, work = Counter[int | None](), 0
    topk = architecture.experts.topk if architecture.experts else 0
    for name, weight in architecture.weights.items():
        if layer_of(name) is None or not is_linear(name, weight.shape):
            continue
        (height, width), count = weight.shape, weight.experts or 1
        layers[layer_of(name)] += count * height * width
        if name in heard:
            layers[layer_of(name)] += tokens * width * (topk if weight.experts else 1)
            one = width * (width + 2 * height)
            work = max(work, one, min(count * one, batch))
    ends = 2 * math.prod(architecture.weights[EMBEDDING].shape)
    return itemsize * (ends + max(layers.values(), default=0)) + BYTES_A_BATCH_VALUE * work


def values_at_a_time() -> int:
    """Of the weights and moments of a batch of experts. On a GPU they take at most a quarter of it."""
    if not torch.cuda.is_available():
        return 1 << 23
    return min(1 << 30, memory_bytes() // (4 * BYTES_A_BATCH_VALUE))


def band_seconds(plan: Rewrite) -> float:
    """For a way that runs no model, from the time of one band. The first try warms the device up."""
    sizes = {name: math.prod(plan.source.shape(name)) for name in plan.packed if plan.rounds(name)}
    if not sizes:
        return 0.0
    name = max(sorted(sizes), key=sizes.__getitem__)
    rows, times = plan.source.bands(name, CPU_BAND if plan.device.type == "cpu" else GPU_BAND)[0], []
    for _ in range(3):
        start = time.perf_counter()
        amax = float(plan.exact(name, rows)[0].abs().max())
        exact, update = plan.exact(name, rows)
        Rounding.measure(exact, as_float(plan.pack_band(exact, amax)), update)
        times.append(time.perf_counter() - start)
    return min(times) * sum(sizes.values()) / exact.numel()


def multiplies_bf16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def memory_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return psutil.virtual_memory().total


def in_words(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    if seconds < 90 * 60:
        return f"about {(minutes := round(seconds / 60))} minute{'s' * (minutes > 1)}"
    return f"about {seconds / 3600:.{0 if seconds >= 36000 else 1}f} hours"
