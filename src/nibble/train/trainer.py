"""The one trainer. Users' loops and nibble's own make the same four calls on it.

Those are `sample`, `logprobs`, `forward_backward` and `optim_step`. N counts trained tokens, laid end to end.
"""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from nibble.checkpoint.adapter import FILES
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.lora.others import Loras, read_loras, scoring_with
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.generation import GenerateSettings, Sample, read_conversation, sample
from nibble.system.model_places import require_adapter
from nibble.system.places import Place, as_path
from nibble.system.seeds import derive_seed
from nibble.train import passes
from nibble.train.batches import MicroBatches
from nibble.train.budget import Budget, Plan, is_out_of_memory
from nibble.train.optimizer import Optimizer
from nibble.train.passes import Share
from nibble.train.sequences import Loss, PassSettings, as_list, read_ids, read_sequences, slopes_of

Sequences = Sequence[Sequence[int]]


class Trainer:
    """All ranks make the same calls and get the same results. A pass that runs out of memory is retried."""

    def __init__(
        self, optimizer: Optimizer, plan: Plan | None = None, template: Template | None = None
    ) -> None:
        """Sampling needs the `template`."""
        self.plan, self.settings, self._template = plan, optimizer.settings, template
        self._held: tuple[Optimizer, Budget] | None = optimizer, Budget(optimizer, plan)
        self._sampler: EmbeddedSampler | None = None
        self._other: tuple[Any, Loras] | None = None
        self._sample_calls, self._is_published = 0, False
        self._loss: float | None = None
        """The sum of those whose gradients await their step."""

    def sample(
        self,
        prompts: Sequence[Any],
        samples: int = 1,
        max_tokens: int = 256,
        temperature: float = 1.0,
        seed: int | None = None,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        stop: str | Sequence[str] | None = None,
    ) -> list[list[Sample]]:
        """From the present weights. With no `seed`, each call has a new one, derived from the model's."""
        values = {"samples": samples, "max_tokens": max_tokens, "temperature": temperature, "stop": stop}
        values["seed"] = (
            derive_seed(self.settings.seed, "sample", self._sample_calls) if seed is None else seed
        )
        asked = GenerateSettings.parse(values | {"top_k": top_k, "top_p": top_p, "min_p": min_p})
        if not (listed := as_list(prompts)):
            raise Refusal(f"sample needs a list of prompts, not {prompts!r:.60}")
        ids = [self._prompt(prompt, number) for number, prompt in enumerate(listed, 1)]
        if not self._is_published:
            self.sampler.publish(self.steps)
            self._is_published = True
        groups = sample(self.sampler, self.template, ids, asked)
        self._sample_calls += seed is None
        return groups

    def logprobs(
        self,
        sequences: Sequences | MicroBatches,
        *,
        adapter: Place | bool | Loras = True,
        temperature: float = 1.0,
    ) -> list[Tensor]:
        """Entry i of a sequence's tensor is of its token i + 1.

        `adapter` is True for the present weights, False for the base alone, or another adapter's folder.
        """
        batches = sequences if isinstance(sequences, MicroBatches) else self._read(sequences)
        temperature = PassSettings.parse({"temperature": temperature}).temperature
        weights: AbstractContextManager[None] = nullcontext()
        if isinstance(adapter, Mapping) and batches is sequences:  # A loop of nibble's holds its own copy.
            weights = scoring_with(self.model, adapter)
        elif adapter is not True:
            weights = scoring_with(self.model, self._loras(adapter))
        with self._passing(sequences), weights:
            logprobs_N = self.budget.attempt(
                lambda: passes.logprobs(
                    self.model, batches.cut(self.budget.tokens), batches.count, temperature
                )
            )
        return [part.clone() for part in logprobs_N.cpu().split(list(batches.lengths))]

    @overload
    def forward_backward(self, sequences: Sequences, loss: Loss, *, temperature: float = 1.0) -> float: ...

    @overload
    def forward_backward(self, sequences: MicroBatches, loss: Share) -> list[float]: ...

    def forward_backward(self, sequences: Any, loss: Any, *, temperature: float = 1.0) -> Any:
        """Adds the gradient of `loss(logprobs(sequences))` to what has accumulated, and returns the loss.

        A loss that couples sequences costs a second forward pass. nibble's own are sums, and avoid it by
        giving `MicroBatches`: `loss` then gets each of those, and the sums of what it returns come back.
        Under `torch.no_grad()`, that only measures.
        """
        if isinstance(sequences, MicroBatches):
            with self._passing(sequences):
                totals = self.budget.attempt(
                    lambda: passes.summed(self.model, sequences.cut(self.budget.tokens), loss)
                )
            metrics = totals.view(-1).tolist()
            if torch.is_grad_enabled():
                self._loss = (self._loss or 0.0) + metrics[0]
            return metrics
        batches = self._read(sequences)
        if not callable(loss):
            raise Refusal(f"loss must be a function of the list of log-probabilities, not {loss!r:.60}")
        temperature = PassSettings.parse({"temperature": temperature}).temperature
        slopes = partial(slopes_of, loss, list(batches.lengths))
        with self._passing(sequences), torch.enable_grad():
            value = self.budget.attempt(
                lambda: passes.coupled(
                    self.model, list(batches.cut(self.budget.tokens)), batches.count, slopes, temperature
                )
            )
        self._loss = (self._loss or 0.0) + value
        return value

    def optim_step(self, lr: float | None = None, *, step: int | None = None) -> dict[str, float]:
        """AdamW on what has accumulated, at `lr` or the model's. Returns `grad_norm`, before clipping.

        A run gives its `step`, whose rate is the schedule's. It counts the updates that are dropped for not
        being finite, so those are then no refusal.
        """
        optimizer, rate = self.optimizer, PassSettings.parse({"lr": lr}).lr
        if self._loss is None:
            raise Refusal("there is no gradient to step on; call forward_backward first")
        loss, self._loss, self._is_published = self._loss, None, False
        if step is not None:
            return optimizer.step(step, loss, rate)
        metrics = optimizer.step(self.steps + 1, loss, self.settings.lr if rate is None else rate)
        if not math.isfinite(metrics["grad_norm"]):
            raise Refusal("the gradient is not finite, so it was dropped, and the weights are unchanged")
        return metrics

    def prompt_tokens(self, prompt: Any) -> list[int]:
        """The ids that `sample` continues. A message or a conversation goes through the chat template."""
        return self._prompt(prompt, 1)

    def close(self) -> None:
        """Frees the memory. Nothing is saved."""
        self._held = self._sampler = self._other = None
        gc.collect()
        torch.cuda.empty_cache()

    @property
    def steps(self) -> int:
        """The optimizer's, so far."""
        return self.optimizer.updates

    @property
    def model(self) -> LanguageModel:
        return self.optimizer.model

    @property
    def optimizer(self) -> Optimizer:
        return self._require_open()[0]

    @property
    def budget(self) -> Budget:
        return self._require_open()[1]

    @property
    def template(self) -> Template:
        assert self._template
        return self._template

    @property
    def sampler(self) -> EmbeddedSampler:
        """What `sample` runs on. RL drives it turn by turn, and publishes each step's weights to it."""
        if not self._sampler:
            scratch_gb, engine = (
                getattr(self.settings, "scratch_gb", 1.0),
                getattr(self.settings, "engine", None),
            )
            self._sampler = EmbeddedSampler(self.model, scratch_gb, engine)
        return self._sampler

    def _require_open(self) -> tuple[Optimizer, Budget]:
        if self._held is None:
            raise Refusal("the model is closed; load it again")
        return self._held

    def _prompt(self, prompt: Any, number: int) -> list[int]:
        listed = as_list(prompt)
        if listed is None or any(hasattr(part, "keys") for part in listed):
            listed = self.template.prompt(read_conversation(prompt if listed is None else listed, number))
        return read_ids(listed, f"prompt {number}", self.model.architecture.vocabulary)

    def _read(self, sequences: Any) -> MicroBatches:
        examples = read_sequences(
            sequences, self.model.architecture, self.plan.longest if self.plan else None
        )
        return MicroBatches.of_units(self.model, [[example] for example in examples])

    def _loras(self, adapter: Any) -> Loras:
        """The last one stays loaded for as long as its files are the same."""
        if adapter is False or adapter is None:
            return {}
        require_adapter(folder := as_path("adapter", adapter).resolve())
        key = folder, _versions(folder)
        if not self._other or self._other[0] != key:
            self._other = None
            self._other = key, read_loras(self.model, folder)
        return self._other[1]

    @contextmanager
    def _passing(self, sequences: Any) -> Iterator[None]:
        """A run names a lack of memory itself, since it must know that no other rank has heard of it."""
        try:
            with passes.sparing_gradients(self.optimizer):
                yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(sequences, MicroBatches) or not is_out_of_memory(error):
                raise
            raise self.budget.shortage(self.steps + 1, error) from None


def _versions(folder: Path) -> list[tuple[int, int]]:
    found = [file.stat() for name in FILES if (file := folder / name).exists()]
    return [(each.st_ino, each.st_mtime_ns) for each in found]
