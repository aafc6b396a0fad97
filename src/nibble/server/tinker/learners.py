"""The model's side of training: one model of `nibble.load` for each client, all over one copy of the base."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nibble.api.load_settings import LoadSettings
from nibble.api.model import Model
from nibble.data.settings import TemplateSettings
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.lora.others import TrainableLora, new_lora, training_with
from nibble.model.settings import LoraSettings
from nibble.server.settings import ServerSettings
from nibble.server.tinker.bodies import AdamParams
from nibble.server.tinker.passes import Pass
from nibble.server.tinker.wire import write_output
from nibble.train.adamw import MOMENTS
from nibble.train.optimizer import Diverged


class Learners:
    """The worker calls these by name, on every rank."""

    def __init__(self, base: str, model: LanguageModel, settings: ServerSettings) -> None:
        self._base, self._model = base, model
        shared = {"model", "micro_batch_tokens", *TemplateSettings.model_fields} & settings.model_fields_set
        self._settings = {name: getattr(settings, name) for name in shared}
        self._open: dict[str, tuple[Model, TrainableLora]] = {}
        self._lost: dict[str, str] = {}

    def create(
        self, name: str, lora: LoraSettings, seed: int, state: Path | None, keeps_moments: bool
    ) -> None:
        settings, own = (
            LoadSettings(lora=lora, seed=seed, **self._settings),
            new_lora(self._model, lora, seed),
        )
        with training_with(self._model, own):
            model = Model(self._base, None, settings, self._model)
            if state:
                model.load_state(state)
        if not keeps_moments:
            model.optimizer.updates = 0
            for moments in model.optimizer.adam.state.values():
                torch._foreach_zero_([moments[moment] for moment in MOMENTS])
        self._open[name] = model, own

    def unload(self, name: str) -> None:
        self._lost.pop(name, None)
        if name in self._open:
            self._open.pop(name)[0].close()

    def run_pass(self, name: str, work: Pass) -> bytes:
        with self._using(name) as model:
            outputs, loss = work.run(model)
        return write_output(outputs, {"loss:sum": loss})

    def optim_step(self, name: str, adam: AdamParams) -> dict[str, float]:
        with self._using(name) as model:
            optimizer = model.optimizer
            if all(parameter.grad is None for parameter in optimizer.parameters):
                return {}
            optimizer.settings = optimizer.settings.model_copy(
                update={"clip_grad": adam.grad_clip_norm or math.inf}
            )
            optimizer.adam.param_groups[0].update(
                betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
            )
            try:
                return {"unclipped_grad_l2:mean": model.optim_step(adam.learning_rate)["grad_norm"]}
            except Diverged as cause:
                self._lost[name] = str(cause)
                raise

    def save_state(self, name: str, folder: Path) -> None:
        with self._using(name) as model:
            model.save_state(folder)

    def save_adapter(self, name: str, folder: Path) -> None:
        with self._using(name) as model:
            model.save(folder)

    @contextmanager
    def _using(self, name: str) -> Iterator[Model]:
        if name not in self._open or name in self._lost:
            raise Refusal(f"the model {name} is lost: {self._lost.get(name, 'it was not created')}")
        model, lora = self._open[name]
        with training_with(self._model, lora):
            yield model
