"""Many stored tensors read onto a device at once, by several threads and without a tensor for each."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import batched, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nibble.checkpoint.tensor_file import Stored
from nibble.errors import Refusal

THREADS = 8
BYTES_A_TURN = 2**23
"""What a thread reads before it copies to a GPU, and so the pinned memory that it holds."""


class _Span(NamedTuple):
    file: Path
    name: str
    offset: int
    size: int


def read_all(parts: Sequence[Stored], device: torch.device) -> Tensor:
    """Along a new first axis. They have one type and one shape, which is not empty, and no strides."""
    result = torch.empty(len(parts), *parts[0].shape, dtype=parts[0].dtype, device=device)
    size, bytes_N = parts[0].nbytes, result.view(-1).view(torch.uint8)
    spans = [
        _Span(part.file, part.name, part.offset + start, min(size - start, BYTES_A_TURN))
        for part in parts
        for start in range(0, size, BYTES_A_TURN)
    ]
    turns = list(batched(spans, math.ceil(BYTES_A_TURN / 2 / size)))
    targets = bytes_N.split([sum(span.size for span in turn) for turn in turns])
    if len(turns) == 1:
        _fill(targets[0], turns[0])
        return result
    if result.is_cuda:  # The threads copy on the default stream, and this memory may still be in use.
        torch.cuda.current_stream(device).synchronize()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(_fill, targets, turns))
    return result


def _fill(target_N: Tensor, spans: Sequence[_Span]) -> None:
    with torch.cuda.device(target_N.device) if target_N.is_cuda else nullcontext():
        on_host_N = target_N
        if target_N.is_cuda:
            on_host_N = torch.empty(len(target_N), dtype=torch.uint8, device="cpu", pin_memory=True)
        room = on_host_N.numpy().data
        for file, together in groupby(spans, attrgetter("file")):
            with file.open("rb", buffering=0) as handle:
                for span in together:
                    _read(handle.fileno(), span, room[: span.size])
                    room = room[span.size :]
        if target_N.is_cuda:
            target_N.copy_(on_host_N)


def _read(descriptor: int, span: _Span, room: memoryview) -> None:
    while room:
        if not (count := os.preadv(descriptor, [room], span.offset + span.size - len(room))):
            raise Refusal(f"{span.file} is cut off inside {span.name}")
        room = room[count:]
