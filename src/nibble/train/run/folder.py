"""A training folder while a run owns it: the lock, the log, saving, resuming and stopping."""

import json
import math
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock, Timeout

from nibble.checkpoint import locate
from nibble.checkpoint.adapter import save_adapter
from nibble.errors import Refusal
from nibble.model.adapters import extract_adapter
from nibble.model.language_model import LanguageModel
from nibble.system import files
from nibble.system.progress import notice, progress
from nibble.system.provenance import provenance
from nibble.train.optimizer import Optimizer
from nibble.train.run import identity, state
from nibble.train.run.job import Job
from nibble.train.run.trackers import Tracker, numbers, open_trackers
from nibble.train.settings import TrainSettings

FORMAT_VERSION = 1
MOST_SKIPS_IN_A_ROW = 5
PRODUCTS = ("adapter", "best", "evaluation.json", "final_plan.json")


class Run:
    def __init__(
        self, kind: str, job: Job, settings: TrainSettings, model: LanguageModel, inputs: Mapping[str, Any]
    ) -> None:
        """`inputs` are what is trained on, by name. A resumed run must have the same."""
        self.kind, self.job, self.model, self.ranks = kind, job, model, model.ranks
        self.settings = settings.model_copy(update={"lora": model.lora})
        self.optimizer = Optimizer(model, settings)
        self.tensors = self.optimizer.tensors()
        self.counters: dict[str, Any] = {}
        """These two are saved and restored. A loop adds its own before it enters."""
        self.step = self._saved_step = self._signal = 0
        digests = {
            "the base": identity.folder_digest(locate(job.model)),
            "the starting adapter": identity.folder_digest(job.adapter) if job.adapter else None,
            **{name: identity.digest(value) for name, value in inputs.items()},
        }
        self._identity = identity.identity(kind, self.settings, digests)
        self._states = (
            job.states / identity.digest([self._identity, settings.steps])
            if job.states
            else job.out / "state"
        )
        self._log = job.out / "metrics.jsonl"
        self._exits = ExitStack()
        self._trackers: list[Tracker] = []

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            if self.ranks.is_first:
                exits.enter_context(_lock(self.job.out))
                if self.job.fresh:
                    files.remove(self._states)
            self.ranks.agree(torch.zeros(1))  # The others wait for that.
            log = self._resume()
            if self.ranks.is_first:
                self._trackers = open_trackers(self.job.out, self.settings, self.step, exits)
                self._start_folder(log)
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    exits.callback(signal.signal, number, signal.signal(number, self._ask_to_stop))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        with self._exits:
            if error is None and self.job.states and self.ranks.is_first:
                files.remove(self._states)

    def train(self, take_step: Callable[[int], Mapping[str, Any]]) -> None:
        """Takes the steps that are left, logs each, and leaves the adapter in the folder."""
        last_save = time.monotonic()
        with progress(self.kind, self.settings.steps, self.step) as advance:
            while self.step < self.settings.steps:
                began = time.monotonic()
                try:
                    metrics = dict(take_step(self.step + 1))
                except Refusal:  # A reward or a sampler failed, which is before a step changes anything.
                    self._save()
                    raise
                self.step += 1
                self._count_skips(metrics)
                self._write({"step": self.step, **metrics, "seconds": round(time.monotonic() - began, 3)})
                headline = "reward_mean" if "reward_mean" in metrics else "loss"
                advance(note=f"step {self.step}  {headline} {metrics[headline]:.4g}")
                if self.counters["skipped_in_a_row"] >= MOST_SKIPS_IN_A_ROW:
                    raise Refusal(
                        f"loss or gradient was not finite in {MOST_SKIPS_IN_A_ROW} steps in a row; lower lr"
                    )
                due = time.monotonic() - last_save >= self.settings.save_seconds
                stop, due = self.ranks.total(torch.tensor([self._signal, due])).tolist()
                if stop or due:
                    self._save()
                    self.write_adapter("adapter")
                    last_save = time.monotonic()
                if stop:
                    notice(f"Saved step {self.step}. The same command resumes from there.")
                    raise SystemExit(128 + (self._signal or signal.SIGTERM))
        if not self.job.states:
            self._save()
        self.write_adapter("adapter")

    def write_adapter(self, name: str) -> None:
        adapter = extract_adapter(self.model, self.job.model)
        if self.ranks.is_first:
            save_adapter(self.job.out / name, adapter)

    def _resume(self) -> str:
        """Restores the latest state, if there is one, and returns its log."""
        if not (latest := state.latest_state(self._states)):
            return ""
        folder, record = latest
        defaults = identity.identity(self.kind, type(self.settings)(), {})
        changes = identity.differences(record["identity"], self._identity, defaults)
        only_the_reward = list(changes) == [identity.REWARD]
        if changes and not (only_the_reward and getattr(self.settings, "accept_new_reward", False)):
            remedy = "--fresh starts over" + (
                ", and accept_new_reward=true goes on" if only_the_reward else ""
            )
            raise Refusal(f"{self.job.out} holds another run: {'; '.join(changes.values())}. {remedy}")
        if record["step"] > self.settings.steps:
            raise Refusal(f"{self.job.out} is already at step {record['step']}; ask for as many, or --fresh")
        state.load_tensors(folder, self.tensors)
        self.step = self._saved_step = record["step"]
        self.optimizer.updates = record["updates"]
        self.counters.update(record["counters"])
        notice(f"Resuming after step {self.step}.")
        return (folder / self._log.name).read_text(encoding="utf-8")

    def _start_folder(self, log: str) -> None:
        if not self.step:  # What an earlier run left must not pass for this one's.
            for product in PRODUCTS:
                files.remove(self.job.out / product)
        files.write_text(self._log, log)
        record = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "seed": self.settings.seed,
            "model": self.job.model,
            "adapter": self.job.adapter and str(self.job.adapter),
            "ranks": self.ranks.size,
            **provenance(),
            "settings": self.settings.model_dump(mode="json"),
        }
        files.write_json(self.job.out / "run.json", record)

    def _save(self) -> None:
        if self.step > self._saved_step:
            record = {
                "identity": self._identity,
                "updates": self.optimizer.updates,
                "counters": self.counters,
            }
            state.save_state(self._states, self.step, self.tensors, record, self._log, self.ranks)
            self._saved_step = self.step

    def _count_skips(self, metrics: dict[str, Any]) -> None:
        skipped = not math.isfinite(metrics["loss"] + metrics["grad_norm"])
        self.counters["skipped_in_a_row"] = self.counters.get("skipped_in_a_row", 0) + 1 if skipped else 0
        if skipped:
            metrics["skipped"] = self.counters["skipped"] = self.counters.get("skipped", 0) + 1
            notice(f"Warning: step {self.step} was skipped, since its loss or gradient is not finite.")

    def _write(self, metrics: Mapping[str, Any]) -> None:
        if self.ranks.is_first:
            with self._log.open("a", encoding="utf-8") as log:
                log.write(json.dumps(_loggable(metrics), separators=(",", ":")) + "\n")
            for track in self._trackers:
                track(self.step, numbers(metrics))

    def _ask_to_stop(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._signal = number


def _lock(out: Path) -> Any:
    out.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise Refusal(f"another run is using {out}") from None


def _loggable(value: Any) -> Any:
    """Seven digits, which is all that fp32 holds. JSON has no NaN, so that is null."""
    if isinstance(value, Mapping):
        return {key: _loggable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_loggable(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value
