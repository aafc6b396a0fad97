"""A training folder while a run owns it: it takes the steps, and logs, saves and restores them."""

import atexit
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch

from nibble.checkpoint.adapter import is_trained_here, save_adapter, trained_template
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.adapters import extract_adapter
from nibble.model.language_model import LanguageModel
from nibble.system import files
from nibble.system.heap import return_large_blocks
from nibble.system.progress import notice, progress
from nibble.system.provenance import provenance
from nibble.train.optimizer import Diverged, Optimizer
from nibble.train.run import ownership, state
from nibble.train.run.identity import Identity
from nibble.train.run.job import Job
from nibble.train.run.log import as_line, costs, summary
from nibble.train.run.samples import Samples
from nibble.train.run.skips import Skips
from nibble.train.run.stopping import StopRequest, leave_ranks
from nibble.train.run.trackers import Tracker, numbers, open_trackers
from nibble.train.settings import TrainSettings

FORMAT_VERSION = 1


class Run:
    def __init__(
        self,
        kind: str,
        job: Job,
        settings: TrainSettings,
        model: LanguageModel,
        inputs: Mapping[str, Any],
        template: Template | None = None,
        mended: bool = False,
    ) -> None:
        """`inputs` are what is trained on, by name. A resumed run must have the same.

        `mended` says that release 0.1 read the same data file into other rows.
        """
        self._template = template
        self.kind, self.job, self.model, self.ranks = kind, job, model, model.ranks
        self.settings = settings.model_copy(update={"lora": model.lora})
        self.optimizer = Optimizer(model, settings)
        self.tensors = self.optimizer.tensors()
        self.counters: dict[str, Any] = {}
        """These two are saved and restored. A loop adds its own before it enters."""
        self.samples = Samples(job.out, self.counters)
        self.step = self._saved_step = 0
        self._skips, self._stop = Skips(self.optimizer, self.counters), StopRequest()
        earlier = trained_template(job.adapter) if job.adapter else None
        if template and earlier and self.ranks.is_first and not _agrees(earlier, template.arguments):
            notice(
                f"Warning: {job.adapter} was trained with other template settings than this run has; "
                f"its template_options were {earlier['options']}."
            )
        self._identity = Identity(kind, job, self.settings, inputs, template, mended)
        self._states = self._identity.keyed_folder(job.states) if job.states else job.out / "state"
        self._log = job.out / ownership.LOG
        self._replaces_a_run = self._has_stopped = False
        self._exits = ExitStack()
        self._trackers: list[Tracker] = []

    def __enter__(self) -> Self:
        atexit.unregister(leave_ranks)
        with ExitStack() as exits:
            if self.ranks.is_first:
                ownership.require_own(self.job, self.kind)
                exits.enter_context(ownership.lock(self.job.out))
            self.ranks.agree(torch.zeros(1))  # The others wait for that.
            log = "" if self.job.fresh else self._resume()
            if self.ranks.is_first:
                self._trackers = open_trackers(self.job.out, self.settings, self.step, exits)
                # Much can still refuse this run, so an earlier one stays until the first step is taken.
                self._replaces_a_run = not self.step and ownership.holds_run(self.job.out)
                if not self._replaces_a_run:
                    self._start_folder(log)
            self._stop.listen(exits)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        with self._exits:
            if error is None and self.job.states and self.ranks.is_first:
                state.remove_states(self._states)
        # Only where all ranks end together. One that failed alone would wait for the others, and they for it.
        if self.ranks.size > 1 and (error is None or self._has_stopped):
            atexit.register(leave_ranks)

    def train(self, take_step: Callable[[int], Mapping[str, Any]]) -> None:
        """Takes the steps that are left, logs each, and leaves the adapter in the folder."""
        if self.ranks.device.type == "cpu" and self.model.settings.recomputes(0):
            return_large_blocks()
        last_save = time.monotonic()
        with progress(self.kind, self.settings.steps, self.step) as advance:
            while self.step < self.settings.steps:
                began = time.monotonic()
                try:
                    metrics = dict(take_step(self.step + 1))
                except Diverged:
                    raise
                except Refusal:  # A reward or a sampler failed, which is before a step changes anything.
                    self._save()
                    raise
                if self._replaces_a_run:
                    self._start_folder("")
                self.step += 1
                self._skips.count(self.step, metrics)
                spent = costs(metrics["tokens"], time.monotonic() - began, self.ranks.device)
                self._write(line := {"step": self.step, **metrics, **spent})
                advance(note=summary(line))
                self._skips.require_few()
                # Weights that give no finite loss must not push out the states that led to them.
                is_sound = self._skips.is_sound
                due = is_sound and time.monotonic() - last_save >= self.settings.save_seconds
                stop, due = self.ranks.total(torch.tensor([self._stop.signal, due])).tolist()
                if stop or due:
                    self._save()
                    if is_sound:
                        self.write_adapter("adapter")
                    last_save = time.monotonic()
                if stop:
                    notice(f"Saved step {self.step}. The same command resumes from there.")
                    self._has_stopped = True
                    raise SystemExit(self._stop.status)
        if not self.job.states:
            self._save()
        if not self._skips.is_sound:
            raise Refusal("the last weights give a loss that is not finite, so they are no adapter; lower lr")
        self.write_adapter("adapter")

    def write_adapter(self, name: str) -> None:
        adapter = extract_adapter(self.model, self.job.model)
        if self.ranks.is_first:
            adapter = replace(
                adapter.without_zeros(), template=self._template.arguments if self._template else None
            )
            if not is_trained_here(self.job.out / name):
                raise Refusal(f"someone put another adapter in {self.job.out / name}; move it, and run again")
            save_adapter(self.job.out / name, adapter, is_own=True)

    def _resume(self) -> str:
        """Restores the latest state, if there is one, and returns its log."""
        if not (latest := state.latest_state(self._states)):
            return ""
        folder, record = latest
        self._identity.require_same(record["identity"])
        if record["step"] > self.settings.steps:
            raise Refusal(f"{self.job.out} is already at step {record['step']}; ask for as many, or --fresh")
        state.load_tensors(folder, self.tensors)
        self.step = self._saved_step = record["step"]
        self.optimizer.updates = record["updates"]
        self.counters.update(record["counters"])
        notice(f"Resuming after step {self.step}.")
        return (folder / self._log.name).read_text(encoding="utf-8")

    def _start_folder(self, log: str) -> None:
        self._replaces_a_run = False
        if not self.step:
            ownership.clear_results(self.job)
            state.remove_states(self._states)
        record = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "seed": self.settings.seed,
            "model": self.job.model,
            "adapter": self.job.adapter and str(self.job.adapter),
            "data": self.job.data and str(self.job.data),
            "eval_data": self.job.eval_data and str(self.job.eval_data),
            "reward": self.job.reward,
            "digests": self._identity.digests,
            "ranks": self.ranks.size,
            **provenance(),
            "settings": self.settings.model_dump(mode="json"),
        }
        files.write_json(self.job.out / ownership.RECORD, record)
        files.write_text(self._log, log)
        if self.step:  # The file may be of steps after the state.
            self.samples.write()

    def _save(self) -> None:
        if self.step > self._saved_step:
            record = {
                "identity": self._identity.fixed,
                "updates": self.optimizer.updates,
                "counters": self.counters,
            }
            state.save_state(self._states, self.step, self.tensors, record, self._log, self.ranks)
            self._saved_step = self.step

    def _write(self, metrics: Mapping[str, Any]) -> None:
        if self.ranks.is_first:
            with self._log.open("a", encoding="utf-8") as log:
                log.write(as_line(metrics))
            self.samples.write()
            for track in self._trackers:
                track(self.step, numbers(metrics))


def _agrees(part: Mapping[str, Any], whole: Mapping[str, Any]) -> bool:
    return all(whole[key] == value for key, value in part.items())
