"""Builds one rank's share of a model, trains it with the trainer's own code, and reads the allocator."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import torch

from nibble.data.template import Example
from nibble.memory.allocator import Meter, Reading, metered
from nibble.memory.fit import room_here
from nibble.memory.lone_rank import StandIn, absent_peers, dealt_routes, watching_load
from nibble.memory.planner import plan
from nibble.memory.setup import Load, Setup
from nibble.model.language_model import LanguageModel
from nibble.model.loading.loader import DTYPES
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.tasks import Prompt, Score
from nibble.train.optimizer import Optimizer
from nibble.train.rl.trajectory import Group
from nibble.train.rl.update import Policy
from nibble.train.settings import RlSettings
from nibble.train.sft.loop import mean_loss
from nibble.train.trainer import Trainer

MICRO_BATCHES = 2  # Only from the second on are all gradients there while the activations are.


@dataclass
class Measurement:
    built: Reading | None = None
    """None if the weights did not fit."""
    adapter: int = 0
    steps: dict[Load, tuple[Reading, dict[str, Any]]] = field(default_factory=dict)
    """One under each load, if it fitted."""

    @property
    def weights(self) -> int | None:
        return self.built.held - self.adapter if self.built else None


def measure(setup: Setup) -> Measurement:
    measurement = Measurement()
    if plan(setup).weights <= room_here(setup.device):
        with metered(setup.device) as meter, absent_peers(setup.ranks):
            try:
                _build_and_train(setup.changed("model", device=setup.device), meter, measurement)
            except torch.OutOfMemoryError:
                return measurement
    return measurement


def _build_and_train(setup: Setup, meter: Meter, measurement: Measurement) -> None:
    settings = setup.settings
    with meter.stretch() as built:
        model = LanguageModel(StandIn(setup), setup.architecture, settings.model, settings.lora)
    model.recompute_plan = lambda _: setup.savings
    measurement.built = built
    measurement.adapter = sum(held.parameter.nbytes for held in model.trainable.values())
    # A GPU says when it is full. A CPU would swap, or have the process killed.
    if setup.device == "cpu" and plan(replace(setup, load="skewed")).peak > room_here("cpu"):
        return
    optimizer = Optimizer(model, settings)
    if isinstance(settings, RlSettings):
        with meter.stretch() as reading:
            figures = _rl_step(model, optimizer, setup, settings)
        measurement.steps[setup.load] = reading, figures
        return
    # A rank that has all the experts gets as many rows under either load.
    for step, load in enumerate(get_args(Load) if setup.layout.ep > 1 else [setup.load], 1):
        with meter.stretch() as reading, watching_load(model, setup) as seen:
            figures = _step(step, model, optimizer, replace(setup, load=load))
        measurement.steps[load] = reading, seen | figures


def _step(step: int, model: LanguageModel, optimizer: Optimizer, setup: Setup) -> dict[str, Any]:
    # Tokens outside this rank's part of the embedding would be zeros, since no peer adds its part.
    vocabulary, count = setup.architecture.vocabulary // setup.layout.tp, MICRO_BATCHES * model.ranks.dp
    drawn = torch.randint(vocabulary, (count, setup.tokens), generator=torch.Generator().manual_seed(step))
    routes = dealt_routes(setup)
    examples = [Example([n % vocabulary], tokens, routes=routes) for n, tokens in enumerate(drawn.tolist())]
    began, before = time.monotonic(), _norms(optimizer)
    loss = (
        mean_loss(model, examples, budget=1) * model.ranks.size
    )  # One example a micro-batch; no peer adds its loss.
    norm = optimizer.step(step, loss)["grad_norm"]
    moved = int((_norms(optimizer) != before).sum())
    if not (math.isfinite(loss + norm) and moved):
        raise RuntimeError(f"the measured step trained nothing: loss {loss}, gradient norm {norm}")
    return {
        "loss": loss,
        "grad_norm": norm,
        "updates": optimizer.updates,
        "factors": len(before),
        "factors_moved": moved,
        "seconds": round(time.monotonic() - began, 2),
    }


def _rl_step(
    model: LanguageModel, optimizer: Optimizer, setup: Setup, settings: RlSettings
) -> dict[str, Any]:
    """Every sample runs to `max_tokens`. Routers choose freely, since the engine has no load to be dealt."""
    settings = settings.model_copy(update={"micro_batch_tokens": setup.tokens})
    trainer = Trainer(optimizer)
    trainer.budget.may_share = False  # A run shares a prompt only with memory that the plan leaves over.
    sampler, policy = EmbeddedSampler(model, settings.scratch_gb, settings.engine), Policy(trainer, settings)
    vocabulary, size = setup.architecture.vocabulary // setup.layout.tp, settings.group_size
    shape, generator = (settings.groups, max(setup.prompt_tokens or 0, 1)), torch.Generator().manual_seed(0)
    prompts = torch.randint(vocabulary, shape, generator=generator).tolist()
    began, dtype = time.monotonic(), DTYPES[settings.lora.dtype]
    best = [parameter.detach().to("cpu", dtype, copy=True) for parameter in optimizer.parameters]
    drawn = sampler.sample(
        prompts,
        size,
        Sampling(settings.max_tokens, frozenset(), settings.temperature, settings.top_k, settings.top_p),
        0,
    )
    scores = [Score(number, False, "") for number in range(size)]
    groups = [
        Group.of_answers(Prompt("", ()), prompt, rollouts, [""] * size, scores, [False] * size)
        for prompt, rollouts in zip(prompts, drawn, strict=True)
    ]
    norm = policy.update(1, groups)["grad_norm"]
    moved = sum(
        not now.detach().to("cpu", dtype).equal(before)
        for now, before in zip(optimizer.parameters, best, strict=True)
    )
    if not (math.isfinite(norm) and moved):
        raise RuntimeError(f"the measured step trained nothing: gradient norm {norm}")
    micro_batches = math.ceil(settings.groups * size * settings.max_tokens / setup.tokens / model.ranks.dp)
    return {
        "grad_norm": norm,
        "factors_moved": moved,
        "micro_batches": micro_batches,
        "seconds": round(time.monotonic() - began, 2),
    }


@torch.no_grad()
def _norms(optimizer: Optimizer) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(tuple(optimizer.parameters))).cpu()
