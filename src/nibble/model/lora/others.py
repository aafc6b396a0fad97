"""Another LoRA, or none, in place of the one that is trained, over the same copy of the base."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from nibble.checkpoint.adapter import load_adapter
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.loading.loader import DTYPES, Held, Loader
from nibble.model.lora.adapters import lora_of, require_base
from nibble.model.recompute import Savings
from nibble.model.settings import LoraSettings
from nibble.nvfp4.factors import Factors
from nibble.ops.linear.projection import Lora

Loras = Mapping[str, Lora]
"""By module. An empty one is the bare base."""
Published = dict[str, Factors]
"""By module, the memory that decoding reads a LoRA from."""


@dataclass
class TrainableLora:
    settings: LoraSettings
    loras: Loras
    held: Mapping[str, Held]
    recompute_plan: Callable[[int], Savings] | None = None


class _LoraLoader(Loader):
    """It makes factors as the model's own loader does, and reads no weight."""

    def __init__(self, model: LanguageModel, lora: LoraSettings, seed: int) -> None:
        self.architecture, self.ranks, self.lora, self.seed = model.architecture, model.ranks, lora, seed
        self.factors, self.held, self.dropout = model.architecture.lora_factors(lora), {}, None
        self.offload = None


def new_lora(model: LanguageModel, settings: LoraSettings, seed: int) -> TrainableLora:
    """The one that loading with these settings and this seed would have given, but for any dropout."""
    loader = _LoraLoader(model, settings, seed)
    loras = {module: lora for module in model.projections if (lora := loader._lora(module))}
    loader.hold_other_stages()
    return TrainableLora(settings, loras, loader.held)


@contextmanager
def training_with(model: LanguageModel, lora: TrainableLora) -> Iterator[None]:
    """Within it, a model that was loaded as a bare base is one with this LoRA."""
    assert not model.trainable
    held = model.held
    with _in_place(model, lora.loras, lora.settings):
        try:
            model.held, model.recompute_plan = held | dict(lora.held), lora.recompute_plan
            yield
        finally:
            lora.recompute_plan = model.recompute_plan
            model.held, model.recompute_plan = held, None


@contextmanager
def scoring_with(model: LanguageModel, loras: Loras) -> Iterator[None]:
    """For passes without gradients, and not for sampling. No weight is copied or changed."""
    settings = model.lora
    if loras:  # The rank decides whether the fused kernels serve.
        rank = max(x.b.shape[-1] for x in loras.values())
        settings = (settings or LoraSettings()).model_copy(update={"rank": rank})
    with _in_place(model, loras, settings), torch.no_grad():
        yield


@contextmanager
def _in_place(model: LanguageModel, loras: Loras, settings: LoraSettings | None) -> Iterator[None]:
    own, own_settings = {module: each.lora for module, each in model.projections.items()}, model.lora
    kernels = model.kernels
    try:
        if settings is not own_settings:
            model.lora = settings
            model.choose_kernels()
        for module, projection in model.projections.items():
            projection.lora = loras.get(module)
        yield
    finally:
        model.lora, model.kernels = own_settings, kernels
        for module, projection in model.projections.items():
            projection.lora = own[module]


@contextmanager
def sampling_with(model: LanguageModel, loras: Loras, published: Published) -> Iterator[None]:
    """An engine publishes them into `published`, which LoRAs of one `shape_of` may use in turn."""
    try:
        for module, lora in loras.items():
            lora.published = published.get(module)
        with scoring_with(model, loras):
            yield
    finally:
        for module, lora in loras.items():
            if lora.published:
                published[module], lora.published = lora.published, None


def shape_of(loras: Loras) -> Hashable:
    """All that a CUDA graph captures of them, besides their memory."""
    return frozenset((module, x.a.shape, x.b.shape, x.scale) for module, x in loras.items())


def frozen_copy(model: LanguageModel) -> Loras:
    """Of the LoRA as it is now."""
    device = model.ranks.device
    return {
        module: Lora(
            _frozen(lora.masters[0], device), _frozen(lora.masters[1], device), lora.scale, lora.dtype
        )
        for module, projection in model.projections.items()
        if (lora := projection.lora)
    }


def read_loras(model: LanguageModel, folder: Path, settings: LoraSettings | None = None) -> Loras:
    """This rank's part of a stored adapter, whatever its rank and targets. `settings` give its dtype."""
    dtype = DTYPES[(settings or model.lora or LoraSettings()).dtype]
    adapter, ranks = load_adapter(folder).on_base(model.spelling).without_zeros(), model.ranks
    wanted, loras = model.architecture.lora_factors(lora_of(adapter, LoraSettings())), {}
    for module, pair in adapter.factors.items():
        shards = [ranks.shard(weight) for weight in wanted.get(module, ())]
        if [shard.whole_shape for shard in shards] != [tuple(factor.shape) for factor in pair]:
            raise Refusal(f"{folder} was made for another base: its {module} does not fit this one")
        if module in model.projections:  # Otherwise it is another stage's.
            a, b = (_frozen(x[shard.index], ranks.device) for x, shard in zip(pair, shards, strict=True))
            loras[module] = Lora(a, b, adapter.alpha / adapter.rank, dtype)
    if not adapter.partial and (lacking := wanted.keys() - adapter.factors.keys()):
        raise Refusal(f"{folder} was made for another base: only the model has {min(lacking)}")
    require_base(model, adapter)
    return loras


def _frozen(factor: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(factor.detach().to(device, torch.float32, copy=True).contiguous(), False)
