"""Other ways to take the same step of SFT. All are timed on one model, which takes long to build."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch

from nibble.bench.steps.workload import Shape
from nibble.errors import Refusal
from nibble.memory.fit import GPU_RESERVE, room_here, with_micro_batch_chosen, with_recompute_chosen
from nibble.memory.planner import GB
from nibble.model.language_model import LanguageModel
from nibble.settings import merge, parse_override
from nibble.train.settings import SftSettings

GPU_GB = "card_gb"
KEYS = (
    "model.fused",
    "model.deterministic",
    "model.recompute",
    "model.recomputed_layers",
    "micro_batch_tokens",
    GPU_GB,
)


@dataclass(frozen=True)
class Variant:
    words: str
    shape: Shape
    room: float | None
    """The bytes that its plan may take, if it stands for a smaller GPU."""

    @classmethod
    def parse(cls, words: str, shape: Shape) -> Self:
        values = shape.recipe.settings
        for word in words.split():
            if word.partition("=")[0] not in KEYS:
                raise Refusal(f"--variant takes {', '.join(KEYS)}, not {word!r}; --set takes any setting")
            values = merge(values, parse_override(word))
        gpu, room = values.get(GPU_GB), None
        settings = SftSettings.parse({key: value for key, value in values.items() if key != GPU_GB})
        settings = settings.model_copy(update={"lora": shape.setup.settings.lora})
        setup = replace(shape.setup, settings=settings, tokens=settings.micro_batch_tokens)
        if GPU_GB in values:
            if not isinstance(gpu, int | float) or gpu * GB <= GPU_RESERVE:
                raise Refusal(f"{GPU_GB} needs a number above {GPU_RESERVE / GB:g}, not {gpu!r}")
            room = gpu * GB - GPU_RESERVE
        setup = with_micro_batch_chosen(setup, room or room_here(setup.device))
        if room:
            setup = with_recompute_chosen(setup, room)
        return cls(words, replace(shape, setup=setup), room)

    @contextmanager
    def applied(self, model: LanguageModel) -> Iterator[None]:
        before, limits = model.settings, self.room and self.shape.setup.device == "cuda"
        model.settings = self.shape.setup.settings.model
        model.choose_kernels()
        torch.cuda.empty_cache()
        if self.room and limits:
            free, whole = torch.cuda.mem_get_info()
            context = whole - free - torch.cuda.memory_reserved()
            torch.cuda.set_per_process_memory_fraction(min((self.room + GPU_RESERVE - context) / whole, 1.0))
        try:
            yield
        finally:
            model.settings = before
            model.choose_kernels()
            if limits:
                torch.cuda.set_per_process_memory_fraction(1.0)
