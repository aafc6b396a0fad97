"""All that decides how much memory one rank needs, and reading it from a model's small files."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch

from nibble.checkpoint import Checkpoint, locate, packs
from nibble.checkpoint.conventions import conventions_of
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.checkpoint.layouts import LAYOUTS, read_declaration
from nibble.checkpoint.names import is_routed
from nibble.checkpoint.spelling import Spelling
from nibble.errors import Refusal
from nibble.model.architecture import Architecture, expert_name
from nibble.model.families import cut, read_architecture, text_model
from nibble.model.parallel.stages import Stage, stages
from nibble.model.part import Weight
from nibble.model.recompute import Savings
from nibble.model.settings import ParallelSettings
from nibble.nvfp4 import BLOCK
from nibble.nvfp4.gpus import runs_triton
from nibble.ops import cost
from nibble.ops.choose import Kernels
from nibble.train.settings import RlSettings, TrainSettings

Pack = Literal["experts", "all", "none"]
Load = Literal["balanced", "skewed"]

SHAPES = Path(__file__).parent / "shapes"
"""Models that are known by a bare name, and need no download. Their experts count as packed."""
SKEW = 2
"""Under the skewed load, a rank's experts get this many times their share of the rows."""


@dataclass(frozen=True)
class Setup:
    architecture: Architecture
    packed: frozenset[str]
    """The entries of `architecture.weights` that are in NVFP4."""
    settings: TrainSettings
    tokens: int
    """In a micro-batch."""
    device: Literal["cpu", "cuda"] = "cuda"
    load: Load = "balanced"
    stored_bytes: int = 2
    """Of a value that is not packed."""
    prompt_tokens: int | None = 0
    """Of each of RL's prompts. None if a server samples."""
    least_cache: bool = False
    """Counts a cache for one sample, which is enough to run, and not for all of a step's."""
    sequence_tokens: int | None = None
    """Of each of SFT's sequences. Unset, a micro-batch is one. Eager attention keeps more for short ones."""
    stage_number: int = 0
    """Which of the pipeline's stages the rank is in."""
    tile: int = 0
    on_host: int = 0
    """For these two, see `Savings`."""
    host_room: float = math.inf
    """The bytes that layers' inputs may take in host memory."""
    prefix: int = 0
    """The tokens before the micro-batch's own, which another has computed."""
    held: int = 0
    """The bytes that are kept meanwhile for other micro-batches."""

    @property
    def layout(self) -> ParallelSettings:
        return self.settings.model.parallel

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    @cached_property
    def stage(self) -> Stage:
        return stages(self.architecture, self.layout.pp)[self.stage_number]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Those of its stage."""
        return {name: x for name, x in self.architecture.weights.items() if self.stage.holds(name)}

    @cached_property
    def kernels(self) -> Kernels:
        """The plan may be made where there is no GPU."""
        has_triton = self.device == "cuda" or runs_triton(torch.device("cpu"))
        dtype, settings = torch.bfloat16 if self.value_bytes == 2 else torch.float32, self.settings
        return Kernels(self.architecture.needs(settings.model, settings.lora, self.device, has_triton, dtype))

    @property
    def recomputed_layers(self) -> int:
        return sum(map(self.settings.model.recomputes, range(self.architecture.layers)))

    @property
    def savings(self) -> Savings:
        return Savings(self.recomputed_layers, self.tile, self.on_host)

    @property
    def value_bytes(self) -> int:
        """Of an activation."""
        return {"bf16": 2, "fp32": 4, "auto": 2 if self.device == "cuda" else 4}[self.settings.model.dtype]

    @cached_property
    def factors(self) -> dict[str, list[tuple[int, ...]]]:
        """The shapes of this rank's part of each module's A and B."""
        pairs = self.architecture.lora_factors(self.settings.lora)
        own = (module for module in pairs if self.stage.holds(f"{module}.weight"))
        return {module: [self.shard_shape(factor) for factor in pairs[module]] for module in own}

    @cached_property
    def micro_batch(self) -> cost.Load:
        layout, settings, size = self.layout, self.settings, self.value_bytes
        tokens = self.kernels.padded(self.tokens)
        longest = self.sequence_tokens or tokens
        if isinstance(settings, RlSettings):
            longest = (self.prompt_tokens or 0) + settings.max_tokens
        ranks = layout.tp, layout.ep, layout.etp, SKEW if self.load == "skewed" else 1
        sizes = self.device, size, size * self.architecture.hidden
        return cost.Load(tokens, longest, *ranks, *sizes, self.kernels.slow, cache(self._matrix))

    def _matrix(self, module: str) -> cost.Matrix:
        name = f"{module}.weight"
        if not (weight := self.architecture.tables.get(module) or self.architecture.weights.get(name)):
            return cost.Matrix()
        shape, size, lora = self.shard_shape(weight), self.value_bytes, self.settings.lora
        copies = self.stored_bytes < size and name in self.architecture.weights  # Not so a tied head.
        if name in self.packed:  # On a GPU, only experts are sure to go through a fused kernel.
            copies = self.device == "cpu" or self.settings.model.backend == "torch" or not is_routed(name)
        frozen = cost.Matrix(shape[1], copies * math.prod(shape) * size)
        if not (values := sum(map(math.prod, self.factors.get(module, ())))):
            return frozen
        reads_master = "experts" not in self.kernels.slow and module not in self.architecture.tables
        rounded = values * size * (lora.dtype == "bf16" or size == 2) * (not reads_master)
        return frozen._replace(
            factors=4 * values, rounded=rounded, narrow=lora.rank * size, wide=shape[2] * size
        )

    def shard_shape(self, weight: Weight) -> tuple[int, ...]:
        """One rank's part, behind an axis that counts its matrices."""
        shape = list(weight.shape)
        if weight.split is not None:
            shape[weight.split] //= self.layout.etp if weight.experts else self.layout.tp
        return (weight.experts // self.layout.ep if weight.experts > 1 else 1, *shape)

    def changed(self, section: Literal["model", "lora"], **values: Any) -> Self:
        part = getattr(self.settings, section).model_copy(update=values)
        return replace(self, settings=self.settings.model_copy(update={section: part}))

    def unsplit(self) -> Self:
        """With a micro-batch that holds a whole sample with its prompt, or a whole row of `max_length`."""
        longest = min(self.settings.max_length or 0, self.architecture.max_positions)
        if isinstance(self.settings, RlSettings):
            longest = (self.prompt_tokens or 0) + self.settings.max_tokens - 1
        return replace(self, tokens=max(self.tokens, longest))

    def repacked(self, pack: Pack) -> Self:
        weights = self.architecture.weights.items()
        packed = frozenset(name for name, w in weights if pack != "none" and packs(name, w.shape, pack))
        return replace(self, packed=packed)

    @property
    def pack(self) -> str:
        kinds: tuple[Pack, ...] = ("none", "experts", "all")
        return next((kind for kind in kinds if self.repacked(kind).packed == self.packed), "mixed")

    def check(self) -> None:
        self.architecture.check_layout(self.layout)
        for name, weight in self.architecture.weights.items():
            if name in self.packed:
                _, rows, columns = self.shard_shape(weight)
                if columns % BLOCK:
                    raise Refusal(
                        f"this layout cuts {name} to a width of {columns}, inside a block of {BLOCK}"
                    )
                if rows % BLOCK and self.settings.model.layouts == 2:
                    raise Refusal(f"a second layout needs rows in blocks of {BLOCK}, and {name} has {rows}")


def read_setup(model: str, settings: TrainSettings, tokens: int, layers: int | None = None) -> Setup:
    """With the checkpoint's own packing, and the model's own default LoRA. It reads no weight."""
    known = model in {shape.name for shape in SHAPES.iterdir()} and not Path(model).exists()
    folder = SHAPES / model if known else locate(model, weights=False)
    config = read_json(folder / CONFIG)
    architecture = read_architecture(config)
    if layers and layers > architecture.layers:
        raise Refusal(f"{model} has {architecture.layers} layers, so it cannot be cut to {layers}")
    if layers:
        architecture = read_architecture(cut(config, layers))
    text = text_model(config)
    stored_bytes = 4 if (text.get("dtype") or text.get("torch_dtype")) == "float32" else 2
    packed = _packed_in(folder, config, architecture)
    settings = settings.model_copy(update={"lora": architecture.complete_lora(settings.lora)})
    setup = Setup(architecture, packed, settings, tokens, stored_bytes=stored_bytes)
    return setup.repacked("experts") if known else setup


def is_full_size(architecture: Architecture) -> bool:
    return architecture.weights == read_architecture(read_json(SHAPES / "glm52" / CONFIG)).weights


def _packed_in(folder: Path, config: dict[str, Any], architecture: Architecture) -> frozenset[str]:
    declaration = read_declaration(folder, config)
    if declaration.method not in LAYOUTS and not declaration.fp4:
        return frozenset()
    names = {entry: expert_name(entry, 0) for entry in architecture.weights}
    try:  # Headers tell NVFP4 from FP8, which a config may declare side by side.
        stored = Checkpoint.open(folder)
        return frozenset(entry for entry, name in names.items() if name in stored and stored.is_packed(name))
    except Refusal:
        spelled = Spelling.of(declaration.unpacked + declaration.targets, conventions_of(config)).stored
        modules = {
            entry: name.removesuffix(".weight")
            for entry, name in names.items()
            if packs(name, architecture.weights[entry].shape, "all")
            or name.removesuffix(".weight") in declaration.fp4
        }
        if found := frozenset(e for e, module in modules.items() if declaration.packs(spelled(module))):
            return found
        # Targets may be written for vLLM, which keeps the files' names but for the projection's.
        split = {entry: module.rpartition(".") for entry, module in modules.items() if declaration.targets}
        return frozenset(
            e for e, (at, _, leaf) in split.items() if declaration.packs(f"{spelled(at)}.{leaf}")
        )
