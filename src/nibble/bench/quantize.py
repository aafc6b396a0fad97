"""The CPU quantizer beside torchao's, and `nibble quantize` on two checkpoints, one ten times the other."""

import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from nibble.checkpoint import save_weights
from nibble.checkpoint.convert import quantize_checkpoint
from nibble.checkpoint.folder import CONFIG, WEIGHTS, require_space
from nibble.errors import Refusal
from nibble.nvfp4 import dequantize, quantize
from nibble.system.extras import install_command
from nibble.system.files import write_json
from nibble.system.provenance import provenance

EXPERT_SHAPE = (2048, 6144)  # One projection of a GLM-5.2 expert.
EXPERTS = (2, 20)
REPEATS = 7


def measure() -> dict[str, Any]:
    weight = (0.02 * torch.randn(EXPERT_SHAPE, generator=torch.Generator().manual_seed(0))).bfloat16()
    return {
        "format_version": 1,
        **provenance(),
        "kernels": _beside_torchao(weight),
        "checkpoints": [_whole_checkpoint(weight, experts) for experts in EXPERTS],
        "memory_bound_gb": 1 + 3 * weight.nbytes / 1e9,
    }


def table(figures: dict[str, Any]) -> str:
    kernels = figures["kernels"]
    lines = [
        f"{kernels['shape']} bf16, median of {REPEATS}",
        f"{'':10} {'nibble':>10} {'torchao':>10}  speed-up",
    ]
    for name in ("quantize", "dequantize"):
        row = kernels[name]
        times = f"{row['nibble_ms']:7.1f} ms {row['torchao_ms']:7.1f} ms"
        lines.append(
            f"{name:10} {times} {row['speedup']:8.1f}x  {'identical' if row['identical'] else 'DIFFERENT'}"
        )
    lines += ["", "checkpoint       time   CPU time  peak memory"]
    for row in figures["checkpoints"]:
        times = f"{row['seconds']:8.2f} s {row['cpu_seconds']:8.2f} s"
        lines.append(f"{row['source_gb']:7.2f} GB {times} {row['peak_gb']:9.2f} GB")
    return "\n".join(lines)


def _beside_torchao(weight: torch.Tensor) -> dict[str, Any]:
    try:
        import torchao
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    except ImportError:
        raise Refusal(f"this benchmark compares with torchao: run `{install_command('torchao')}`") from None

    def torchao_quantize() -> Any:
        return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))

    ours, theirs = quantize(weight), torchao_quantize()
    same_bytes = (
        torch.equal(ours.codes, theirs.qdata)
        and torch.equal(ours.block_scales, theirs.scale.view(torch.uint8))
        and torch.equal(ours.tensor_scale, theirs.per_tensor_scale)
    )
    same_values = torch.equal(dequantize(ours), theirs.dequantize())
    return {
        "shape": list(weight.shape),
        "torchao": torchao.__version__,
        "quantize": _race(lambda: quantize(weight), torchao_quantize) | {"identical": same_bytes},
        "dequantize": _race(lambda: dequantize(ours), theirs.dequantize) | {"identical": same_values},
    }


def _race(ours: Callable[[], object], theirs: Callable[[], object]) -> dict[str, Any]:
    def milliseconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - start)

    # Taking turns lets any other load on the machine fall on both.
    turns = [(milliseconds(ours), milliseconds(theirs)) for _ in range(REPEATS)]
    nibble, torchao = (statistics.median(times) for times in zip(*turns, strict=True))
    return {"nibble_ms": nibble, "torchao_ms": torchao, "speedup": torchao / nibble}


def _whole_checkpoint(weight: torch.Tensor, experts: int) -> dict[str, Any]:
    projections = {"gate_proj": weight, "up_proj": weight, "down_proj": weight.T.contiguous()}
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{name}.weight": values
        for expert in range(experts)
        for name, values in projections.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        require_space(source, len(tensors) * weight.nbytes)
        save_weights(source, tensors)
        write_json(source / CONFIG, {})
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh_process:
            run = fresh_process.submit(_quantize_on_cpu, source, Path(scratch) / "target").result()
        return {"source_gb": (source / WEIGHTS).stat().st_size / 1e9, **run}


def _quantize_on_cpu(source: Path, target: Path) -> dict[str, float]:
    """The times leave out the start of Python and torch. The peak includes them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    start, cpu_start = time.perf_counter(), time.process_time()
    quantize_checkpoint(source, target)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    if (status := Path("/proc/self/status")).exists():  # On Linux, getrusage would count the parent's peak.
        peak = 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return times | {"peak_gb": peak / 1e9}
