"""Distillation: the student samples or the data speaks, the teacher scores, and the student moves nearer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nibble.checkpoint import locate
from nibble.data.shelf import Shelf
from nibble.data.template import Example, Template
from nibble.errors import Refusal
from nibble.system.progress import activity, notice
from nibble.system.seeds import derive_seed
from nibble.tasks import Prompt
from nibble.train.batches import MicroBatch, MicroBatches, trained_tokens
from nibble.train.budget import Plan
from nibble.train.determinism import repeatable
from nibble.train.distill import objective
from nibble.train.distill.server import ServerTeacher, is_url
from nibble.train.distill.teacher import LocalSource, LocalTeacher, local_source
from nibble.train.opening import length_limits, open_trainer
from nibble.train.rl.prompts import RlData
from nibble.train.run.folder import Inputs, Run
from nibble.train.run.job import Job
from nibble.train.run.ownership import require_own
from nibble.train.settings import DistillSettings
from nibble.train.sft.data import SftData
from nibble.train.steps import batch_step
from nibble.train.template import training_template
from nibble.train.trainer import Trainer

Teacher = LocalTeacher | ServerTeacher


def train_distill(job: Job, rows: Shelf[Any], settings: DistillSettings, plan: Plan | None = None) -> None:
    """`rows` are prompts if the settings say `on_policy`, and otherwise chats."""
    require_own(job, "distill", has_best=False, keeps_adapters=bool(settings.keep_every))
    template = training_template(locate(job.model), settings, () if settings.on_policy else rows)
    source = _find_teacher(job, settings, template)
    positions, longest = length_limits(job, plan)
    positions = min(positions, source.positions) if isinstance(source, LocalSource) else positions
    kind = RlData if settings.on_policy else SftData
    data = kind(rows, template, settings, positions, longest)
    trained: Sequence[Any] = data.prompts if isinstance(data, RlData) else data.chats
    held_out: Sequence[Any] = data.held_out if isinstance(data, RlData) else [[x] for x in data.held_out]
    settings = settings.for_rows(len(trained), are_sampled=isinstance(data, RlData))
    require_own(job, "distill", bool(held_out))
    trainer = open_trainer(job, settings, template, plan, data.longest)
    teacher = source.open(trainer.model) if isinstance(source, LocalSource) else source
    inputs = Inputs({"the data": data.digest, "the teacher": source.digest}, len(trained))
    with Run("distill", job, trainer, inputs, bool(held_out)) as run:
        lesson = Lesson(trainer, teacher, settings)
        run.train(partial(batch_step, trainer, settings, trained, held_out, lesson.measure))


def _find_teacher(job: Job, settings: DistillSettings, template: Template) -> LocalSource | ServerTeacher:
    assert job.teacher
    if not is_url(job.teacher):
        return local_source(job.teacher, job.model, template)
    if settings.loss_type not in (None, "token"):
        raise Refusal(
            f"loss_type={settings.loss_type} needs the whole vocabulary, and so a local teacher; "
            "a server takes loss_type=token"
        )
    with activity("asking the teacher"):
        return ServerTeacher(job.teacher, settings.teacher_model, template)


class Lesson:
    def __init__(self, trainer: Trainer, teacher: Teacher, settings: DistillSettings) -> None:
        self._trainer, self._teacher, self._settings = trainer, teacher, settings
        self.loss_type: str = settings.loss_type or ("reverse_kl" if settings.on_policy else "forward_kl")
        if isinstance(teacher, ServerTeacher):
            self.loss_type = "token"
        if trainer.model.ranks.is_first:
            subject = "the student's own samples" if settings.on_policy else "the data's own text"
            notice(f"Distilling on {subject}, with loss_type={self.loss_type}.")

    def measure(self, rows: Sequence[Any], step: int) -> dict[str, float]:
        """The mean loss of a token. Where gradients are enabled, it accumulates them too."""
        on_policy = self._settings.on_policy
        examples = self._answers(rows, step) if on_policy else [one for chat in rows for one in chat]
        model, teacher, count = self._trainer.model, self._teacher, trained_tokens(examples)
        if isinstance(teacher, ServerTeacher):
            scores = model.ranks.from_first(partial(teacher.logprobs, examples))
            served_N = torch.tensor(scores, dtype=torch.float32, device=model.ranks.device)

        def ask(batch: MicroBatch) -> Tensor:
            if isinstance(teacher, ServerTeacher):
                return served_N[batch.span]
            return teacher.logprobs(batch) if self.loss_type == "token" else teacher.hidden(batch)

        def share(batch: MicroBatch) -> Tensor:
            theirs_N = ahead.pop(batch).to(model.ranks.device) if ahead else ask(batch)
            if isinstance(teacher, LocalTeacher) and self.loss_type != "token":
                is_forward = self.loss_type == "forward_kl"
                kl_N = objective.whole_kl(model, batch.hidden(model), teacher.model, theirs_N, is_forward)
                return kl_N.index_select(0, batch.inverse).sum() / count
            return objective.token_losses(batch.score(entropy=False).logprobs, theirs_N).sum() / count

        batches, ahead = MicroBatches.of_units(model, [[example] for example in examples]), {}
        # A teacher needs all the stages too, so it cannot run in the midst of the student's schedule.
        with repeatable(model.settings):
            for batch in batches.cut(self._trainer.budget.tokens) if model.pipeline else ():
                theirs_N = ask(batch)
                if model.stage.is_last:
                    ahead[batch] = theirs_N.cpu()
        [loss] = self._trainer.forward_backward(batches, share)
        metrics = {"loss": loss, "tokens": sum(example.tokens for example in examples)}
        return metrics | ({"completion_tokens": count / len(examples)} if on_policy else {})

    def _answers(self, rows: Sequence[Prompt], step: int) -> list[Example]:
        """Held-out prompts get the same seed each time."""
        settings, template = self._settings, self._trainer.template
        prompts = [template.with_options(row.options).prompt(row.messages, row.tools) for row in rows]
        seed = derive_seed(settings.seed, "distill", step)
        groups = self._trainer.sample(
            prompts, settings.samples, settings.max_tokens, settings.temperature, seed
        )
        return [Example(one.prompt_tokens, one.tokens) for group in groups for one in group]
