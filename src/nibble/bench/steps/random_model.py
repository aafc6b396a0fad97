"""A checkpoint of random weights on disk, in ModelOpt's layout, with a shard for each layer."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nibble.bench.steps.workload import Shape
from nibble.checkpoint.folder import CONFIG, INDEX
from nibble.checkpoint.tensor_file import EACH, write_file
from nibble.memory.lone_rank import StandIn
from nibble.memory.setup import Setup
from nibble.model.architecture import EMBEDDING
from nibble.model.loading.random_weights import STANDARD_DEVIATION
from nibble.nvfp4 import Packed, quantize
from nibble.system.files import write_json
from nibble.system.seeds import derive_seed

PACKING = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
WRITERS = 6
VALUES_AT_A_TIME = 2**27


def write_config(folder: Path, shape: Shape) -> None:
    folder.mkdir()
    write_json(folder / CONFIG, shape.config | {"quantization_config": PACKING})


def write_model(folder: Path, shape: Shape) -> None:
    write_config(folder, shape)
    setup = shape.setup
    weights, shards, writing = StandIn(setup), dict[str, str](), deque[Future[None]]()
    layers = groupby(setup.architecture.weights, key=lambda entry: entry.split(".")[:3])
    with ThreadPoolExecutor(WRITERS) as threads:
        for number, (_, entries) in enumerate(layers):
            tensors = dict(tensor for entry in entries for tensor in _stored(entry, weights, setup))
            shard = f"model-{number:05}.safetensors"
            for name, tensor in tensors.items():
                experts = range(len(tensor) if EACH in name else 1)
                shards |= {name.replace(EACH, str(expert)): shard for expert in experts}
            if len(writing) == WRITERS:
                writing.popleft().result()
            writing.append(threads.submit(write_file, folder / shard, tensors))
        for each in writing:
            each.result()
    write_json(folder / INDEX, {"weight_map": shards})


def _stored(entry: str, weights: StandIn, setup: Setup) -> Iterator[tuple[str, Tensor]]:
    weight, name = setup.architecture.weights[entry], entry.replace(".experts.", f".experts.{EACH}.")
    if not weight.experts:
        name, value = entry, weights.read(entry)
    elif entry in setup.packed:
        value = _packed_experts(entry, weight.experts, weight.shape, setup.device)
    else:
        parts: list[Any] = [weights.read(name.replace(EACH, str(n))) for n in range(weight.experts)]
        value = torch.stack(parts)
    if isinstance(value, Packed):
        yield name, value.codes
        yield f"{name}_scale", value.block_scales.view(torch.float8_e4m3fn)
        yield f"{name}_scale_2", value.tensor_scale
    else:  # With a small embedding, deep layers send every token to the same few experts.
        yield name, value.normal_() if entry == EMBEDDING else value


def _packed_experts(entry: str, count: int, shape: tuple[int, ...], device: str) -> Packed:
    generator, parts = torch.Generator(device).manual_seed(derive_seed(0, entry)), []
    for start in range(0, count, step := max(VALUES_AT_A_TIME // (shape[0] * shape[1]), 1)):
        values = torch.empty(min(step, count - start), *shape, dtype=torch.bfloat16, device=device)
        part = quantize(values.normal_(0, STANDARD_DEVIATION, generator=generator))
        parts.append((part.codes, part.block_scales, part.tensor_scale))
    return Packed(*map(torch.cat, zip(*parts, strict=True)))
