"""A whole fused step, forward and backward, against the eager one in fp32, and then against itself.

The model has the user's widths, since kernels are compiled for them, with few layers and random weights.
"""

import gc
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nibble.data.template import Example
from nibble.doctor import Finding
from nibble.memory.setup import Pack, Setup, read_setup
from nibble.model.architecture import Architecture
from nibble.model.language_model import LanguageModel
from nibble.model.loading.random_weights import RandomWeights
from nibble.model.settings import ParallelSettings
from nibble.nvfp4.gpus import runs_triton
from nibble.train.batches import micro_batches
from nibble.train.determinism import repeatable
from nibble.train.settings import RlSettings

USUAL_MODEL = "qwen3-30b"
LEAST_LAYERS, MOST_EXPERTS, MOST_VOCABULARY = 2, 16, 4096
PIECE = {"cuda": 300, "cpu": 5}
"""Tokens of a prompt or an answer. On a GPU, some blocks of attention are then whole, and some cut."""
TIMES_EAGER, SLACK = 2, 2**-8
"""The fused step may err by so many times as much as the eager one in the same dtype, and this much more.
That is one rounding to bf16, which only the eager step gives a LoRA's gradients."""
DEVIATION_OF_B = 0.02

Results = dict[str, Tensor]


def step(model: str | None, settings: RlSettings, device: torch.device) -> Iterator[Finding]:
    if not (runs_triton(device) and settings.model.fused and settings.model.backend != "torch"):
        cause = "these settings take" if runs_triton(device) else "this device takes"
        yield Finding("step", "skipped", f"{cause} the eager step, which is the reference")
        return
    setup = read_setup(model or USUAL_MODEL, settings, settings.micro_batch_tokens)
    pack: Pack = "all" if setup.pack == "all" else "experts" if setup.packed else "none"
    setup = replace(setup, architecture=shortened(setup.architecture)).repacked(pack)
    examples = _examples(setup.architecture, PIECE[device.type])
    # The fused step goes first, so that a kernel that cannot run says so soon.
    first, second = _steps(setup, examples, device, times=2)
    [eager] = _steps(setup, examples, device, fused=False, backend="torch")
    [exact] = _steps(setup, examples, device, fused=False, backend="torch", dtype="fp32")

    errors = {name: _error(first[name], exact[name]) for name in exact}
    limits = {name: TIMES_EAGER * _error(eager[name], exact[name]) + SLACK for name in exact}
    wrong = [name for name in exact if not errors[name] <= limits[name] < math.inf]
    worst = max(wrong or exact, key=lambda name: errors[name] / limits[name])
    detail = f"relative error {errors[worst]:.2g} in {worst}; tolerance {limits[worst]:.2g}"
    cure = "; model.fused=false trains without the fused kernels"
    yield Finding.judge("step", not wrong, detail + cure * bool(wrong))

    if changed := [name for name in first if not first[name].allclose(second[name], 0, 0, equal_nan=True)]:
        detail = f"{len(changed)} of {len(first)} results changed, first {changed[0]}, as in a kernel's race"
        yield Finding("step, again", "failed", detail + cure)
    else:
        yield Finding("step, again", "ok", f"all {len(first)} results have the same bits")


def shortened(whole: Architecture) -> Architecture:
    """As far as the first layer of each kind, with few experts and a small vocabulary."""
    kinds = [(whole.mixer(layer), whole.is_sparse(layer)) for layer in range(whole.layers)]
    layers = min(max(LEAST_LAYERS, 1 + max(map(kinds.index, kinds))), whole.layers)
    if experts := whole.experts:
        count = min(experts.count, max(MOST_EXPERTS, 2 * experts.topk))
        sparse = experts.layers.intersection(range(layers))
        experts = replace(experts, count=count, layers=sparse, groups=1, groups_chosen=1)
    vocabulary = min(whole.vocabulary, MOST_VOCABULARY)
    return replace(whole, layers=layers, mixers=whole.mixers[:layers], experts=experts, vocabulary=vocabulary)


def _examples(architecture: Architecture, piece: int) -> list[Example]:
    """Two answers to one prompt. Their experts are given, since rounding would flip a few choices."""
    random = np.random.default_rng(0)
    prompt, *answers = random.integers(architecture.vocabulary, size=(3, piece)).tolist()
    routes = None
    if experts := architecture.experts:
        ratings = random.random((2 * piece - 1, architecture.layers, experts.count))
        routes = ratings.argsort()[..., : experts.topk]
    return [Example(prompt, answer, routes=routes) for answer in answers]


def _steps(
    setup: Setup, examples: list[Example], device: torch.device, times: int = 1, **changes: object
) -> list[Results]:
    gc.collect()  # The previous model.
    architecture = setup.architecture
    fixed = {"parallel": ParallelSettings(), "deterministic": True, "layouts": 1, "offload_lora": False}
    settings = setup.changed("model", **fixed, **changes).settings
    # Logits of deviation 1: flat ones would agree whatever the layers did.
    weights = RandomWeights(
        architecture,
        pack=None if not setup.packed else "all" if setup.pack == "all" else "experts",
        device=device,
        head_deviation=architecture.hidden**-0.5,
    )
    model = LanguageModel(weights, architecture, settings.model, settings.lora)
    generator = torch.Generator().manual_seed(0)
    for name, held in model.trainable.items():
        if name.endswith("lora_B"):  # While it is zero, A has no gradient.
            held.parameter.data.copy_(DEVIATION_OF_B * torch.randn(held.parameter.shape, generator=generator))
    with repeatable(settings.model):
        return [_results(model, examples) for _ in range(times)]


def _results(model: LanguageModel, examples: list[Example]) -> Results:
    [batch] = micro_batches(model, examples, budget=sum(len(e.prompt) + len(e.completion) for e in examples))
    logprobs_N, entropy_N, _ = batch.score()
    parameters = {f"the gradient of {name}": held.parameter for name, held in model.trainable.items()}
    gradients = torch.autograd.grad(-(logprobs_N + entropy_N).mean(), list(parameters.values()))
    results = {"the log-probabilities": logprobs_N, "the entropies": entropy_N}
    results |= zip(parameters, gradients, strict=True)
    return {name: values.detach().float().cpu() for name, values in results.items()}


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp_min(torch.finfo().tiny))
