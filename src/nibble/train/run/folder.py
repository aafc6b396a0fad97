"""A training folder while a run owns it: it takes the steps, and logs, saves and restores them."""

import atexit
import copy
import gc
import json
import math
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch

from nibble.checkpoint.adapter import trained_template
from nibble.errors import Refusal
from nibble.model.loading.loader import DTYPES
from nibble.ops.choose import in_a_line
from nibble.system.progress import activity, notice, progress
from nibble.system.terminal import unbreakable_output
from nibble.train.budget import is_out_of_memory
from nibble.train.run import ownership, state
from nibble.train.run.identity import OF_THE_LOSS, REWARD, Changes, Identity
from nibble.train.run.job import Job
from nibble.train.run.log import costs, summary
from nibble.train.run.records import FORMAT_VERSION, Records
from nibble.train.run.samples import Samples
from nibble.train.run.saving import Saves
from nibble.train.run.skips import Skips
from nibble.train.run.stopping import StopRequest, leave_ranks
from nibble.train.run.time_limit import TimeLimit
from nibble.train.run.trackers import Tracker, numbers, open_trackers
from nibble.train.trainer import Trainer

__all__ = ["FORMAT_VERSION", "Inputs", "Run"]

SECONDS_BETWEEN_TRIES = 60


class Inputs(NamedTuple):
    """What is trained on. A resumed run must have the same."""

    digests: Mapping[str, str]
    rows: int


class Run:
    def __init__(self, kind: str, job: Job, trainer: Trainer, inputs: Inputs, has_best: bool = True) -> None:
        model, settings = trainer.model, trainer.settings
        assert model.lora
        self.kind, self.job, self.model, self.ranks = kind, job, model, model.ranks
        self.settings = settings.model_copy(update={"lora": model.lora})
        self.optimizer, self.budget, self._plan = trainer.optimizer, trainer.budget, trainer.plan
        self.counters: dict[str, Any] = {}
        """Saved and restored. They must be such as JSON can hold."""
        self.samples, self.step = Samples(job.out, self.counters), 0
        self._best = {
            name: torch.zeros(held.parameter.shape, dtype=DTYPES[model.lora.dtype])
            for name, held in (model.trainable if has_best else {}).items()
        }
        self._tensors = self.optimizer.tensors()
        self._tensors |= {name + state.BEST: (x, model.held[name].shard) for name, x in self._best.items()}
        template = trainer.template.arguments
        earlier = trained_template(job.adapter) if job.adapter else None
        if earlier and not _agrees(earlier, template):
            self._say(
                f"Warning: {job.adapter} was trained with other template settings than this run has; "
                f"its template_options were {earlier['options']}."
            )
        self._identity = Identity(kind, job, self.settings, inputs.digests, inputs.rows, trainer.template)
        self._states = self._identity.keyed_folder(job.states) if job.states else job.out / "state"
        self._saves, self._records = Saves(job, model, self._states, template), Records(job, self.samples)
        self._skips, self._stop = (
            Skips(self.optimizer, self.counters),
            StopRequest(self._is_still_before_step),
        )
        self._counters_before: str | None = None
        """As they were when the step under way began."""
        self._replaces_a_run = self._has_stopped = self._best_is_written = False
        self._exits = ExitStack()
        self._trackers: list[Tracker] = []

    def __enter__(self) -> Self:
        atexit.unregister(leave_ranks)
        with ExitStack() as exits:
            exits.enter_context(unbreakable_output())
            if self.ranks.is_first:
                ownership.require_own(self.job, self.kind, bool(self._best), bool(self.settings.keep_every))
                exits.enter_context(ownership.lock(self.job.out))
            self.ranks.agree(torch.zeros(1))  # The others wait for that.
            with activity("reading the saved state"):
                log = "" if self.job.fresh else self._resume()
            if self.ranks.total(self.ranks.agree(step := torch.tensor(self.step)).ne(step).long()):
                raise Refusal(
                    f"the ranks find different states in {self._states}; nodes must share that folder"
                )
            if self.ranks.is_first:
                self._trackers = open_trackers(self.job.out, self.settings, self.step, exits, self.counters)
                # Much can still refuse this run, so an earlier one stays until the first step is taken.
                self._replaces_a_run = not self.step and ownership.holds_run(self.job.out)
                if not self._replaces_a_run:
                    self._start_folder(log)
            self._stop.listen(exits)
            exits.callback(self._saves.close)
            if self.ranks.device.type == "cuda":
                gc.collect()
                gc.freeze()  # Or the GPU would wait while each full collection walks all that was imported.
                exits.callback(gc.unfreeze)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        with self._exits:
            self._saves.wait()
            if error is None:
                self._saves.require_written()
                if self.job.states and self.ranks.is_first:
                    state.remove_states(self._states)
        # Only where all ranks end together. One that failed alone would wait for the others, and they for it.
        if self.ranks.size > 1 and (error is None or self._has_stopped):
            atexit.register(leave_ranks)

    def train(self, take_step: Callable[[int], Mapping[str, Any]]) -> None:
        """Takes the steps that are left, and logs each. The last save is whole once the run has been left."""
        settings, last_save = self.settings, time.monotonic()
        time_limit = TimeLimit() if self.ranks.is_first else None
        with progress(self.kind, settings.steps, self.step) as advance:
            while self.step < settings.steps:
                advance(note=summary(line := self._take(take_step)))
                self._skips.require_few()
                # Weights that give no finite loss must not push out the states that led to them.
                is_sound, pause = self._skips.is_sound, settings.save_seconds
                if is_sound and settings.keep_every and self.step % settings.keep_every == 0:
                    self._saves.adapter(f"{ownership.KEPT}/step-{self.step}")
                pause = min(pause, SECONDS_BETWEEN_TRIES) if self._saves.has_failed else pause
                due = not pause or (time.monotonic() - last_save >= pause and not self._saves.is_busy)
                due &= is_sound and self.ranks.is_first and self.step < settings.steps
                is_late = bool(time_limit and self.step < settings.steps and time_limit.is_near())
                stop, due, is_late = self.ranks.total(
                    torch.tensor([self._stop.signal, due, is_late])
                ).tolist()
                if stop:
                    self._save_and_stop(SystemExit(self._stop.status))
                if self.job.callbacks and self._call_back(line):
                    self._say(f"A callback ends the run after step {self.step}.")
                    if self.ranks.is_first:
                        self._records.note_early_end(self.step)
                    break
                if is_late:
                    self._save_and_stop(Refusal("stopped before the job's time limit, with every step saved"))
                if due:
                    self._save()
                    if not pause:
                        self._saves.wait()
                    last_save = time.monotonic()
        self._save(with_state=not self.job.states)
        if not self._skips.is_sound:
            self.ranks.from_first(self._saves.wait)
            cause = "the last weights give a loss that is not finite, so they are no adapter"
            raise Refusal(f"{cause}; {self._skips.remedy}")

    def keep_best(self, record: dict[str, Any]) -> None:
        """The present weights are the best so far. `record` says by what."""
        self.counters["best"], self._best_is_written = record, False
        for name, tensor in self._best.items():
            tensor.copy_(self.model.held[name].parameter.detach().to(tensor.dtype))

    def write_best(self) -> None:
        if "best" in self.counters and not self._best_is_written:
            self._saves.adapter("best", self._best)
            self._best_is_written = True

    def _take(self, take_step: Callable[[int], Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the step's line of the log."""
        began, self.optimizer.has_moved = time.monotonic(), False
        self._counters_before = json.dumps(self.counters)
        try:
            metrics = dict(take_step(self.step + 1))
            least = self.counters.get("best", {}).get("held_out_loss", math.inf)
            if (loss := metrics.get("held_out_loss", math.inf)) < least:
                self.keep_best({"step": self.step + 1, "held_out_loss": loss})
            self._counters_before = None
        except BaseException as error:
            self._fail(error)
        if self._replaces_a_run:
            self._start_folder("")
        self.step += 1
        self._skips.count(self.step, metrics)
        spent = costs(metrics["tokens"], time.monotonic() - began, self.ranks.device)
        if (cache := self.model.expert_cache) and (fetched := cache.take_fetched_bytes()) is not None:
            spent["fetched_gb"] = fetched / 1e9
        line = {"step": self.step, **metrics, "lr": self.settings.rate(self.step), **spent}
        if self.ranks.is_first:
            self._records.add(line)
            for track in self._trackers:
                track(self.step, numbers(line))
        return line

    def _call_back(self, line: Mapping[str, Any]) -> bool:
        """Whether one asks to stop. They run on the first rank, and one that fails costs no step."""

        def ask() -> bool:
            answers = [callback(copy.deepcopy(dict(line))) for callback in self.job.callbacks]
            plain = (
                x.item() if isinstance(x, torch.Tensor | np.generic) and not x.ndim else x for x in answers
            )
            return any(answer is True for answer in plain)

        try:
            return self.ranks.from_first(ask)
        except Exception:
            self._save()
            self.ranks.from_first(self._saves.wait)
            if not self._saves.has_failed:
                self._say_how_to_resume()
            raise

    def _is_still_before_step(self) -> bool:
        """Whether a step is under way that has not yet changed a weight."""
        return self._counters_before is not None and not self.optimizer.has_moved

    def _fail(self, error: BaseException) -> NoReturn:
        """Saves the finished steps first. Of several ranks, only a refusal is known to reach them all."""
        failure = self.budget.shortage(self.step + 1, error) if is_out_of_memory(error) else error
        can_save = self._is_still_before_step() and (self.ranks.size == 1 or isinstance(error, Refusal))
        before, self._counters_before = self._counters_before, None
        if can_save and before and self.step:
            traceback.clear_frames(error.__traceback__)  # They hold the step's memory.
            self.optimizer.discard_gradients()
            best = {key: self.counters[key] for key in self.counters.keys() & {"best"}}
            self.counters.clear()
            self.counters.update(json.loads(before) | best)
            self._save()
            self.ranks.from_first(self._saves.wait)
            if not self._saves.has_failed:
                self._say_how_to_resume()
        if failure is error:
            raise error
        raise failure from None

    def _save_and_stop(self, ending: BaseException) -> NoReturn:
        self._save()
        # torchrun ends all ranks when one exits, so the others wait for the writing.
        self.ranks.from_first(self._saves.require_written, passed=OSError)
        self._say_how_to_resume()
        self._has_stopped = True
        raise ending

    def _say_how_to_resume(self) -> None:
        without = " without --fresh" * self.job.fresh
        self._say(f"Saved step {self.step}. The same command{without} resumes from there.")

    def _save(self, with_state: bool = True) -> None:
        with self._saves.saving(self.step):
            if with_state and self.ranks.agree(torch.tensor([int(self.step > self._saves.step)])):
                record: dict[str, Any] = {"identity": self._identity.fixed, "given": self.job.given}
                record |= {"updates": self.optimizer.updates, "counters": self.counters}
                self._saves.state(self.step, self._tensors, record, self._records.log)
            if self._skips.is_sound:
                self._saves.adapter("adapter")
            self.write_best()

    def _resume(self) -> str:
        """Restores the latest state, if there is one, and returns its log."""
        if not (latest := state.latest_state(self._states)):
            return ""
        folder, record = latest
        changes = self._identity.changes_from(record)
        if record["step"] > self.settings.steps:
            raise Refusal(f"{self.job.out} is already at step {record['step']}; ask for at least as many")
        state.load_tensors(folder, self._tensors)
        self.step = self._saves.step = record["step"]
        self.optimizer.updates = record["updates"]
        self.counters.update(record["counters"])
        self._say(f"Resuming after step {self.step}.")
        if self.step == self.settings.steps:
            self._say("That was its last step, so nothing is trained. A higher --steps goes on.")
        if changes:
            self._take_changes(changes)
        return (folder / ownership.LOG).read_text(encoding="utf-8")

    def _take_changes(self, changes: Changes) -> None:
        for name, (old, new) in changes.items():
            change = {"after_step": self.step, "name": name, "from": old, "to": new}
            self.counters.setdefault("changes", []).append(change)
            self._say(f"From here on, {name} is {new!r}. It was {old!r}.")
        self.counters.pop("ahead", None)  # They were sampled ahead under the earlier settings.
        if changes.keys() & OF_THE_LOSS and "held_out_loss" in self.counters.get("best", {}):
            del self.counters["best"]  # Earlier held-out losses are no longer comparable.
        if REWARD in changes:  # What the earlier reward chose and measured says nothing now.
            self.keep_best({"step": self.step + 1, "reward_mean": None, "held_out": False})
            self.counters["before"] = None
            self.write_best()

    def _start_folder(self, log: str) -> None:
        self._replaces_a_run = False
        if not self.step:
            if aside := ownership.make_way(self.job):
                notice(f"The run that was in {self.job.out} is now in {aside}.")
            state.remove_states(self._states)
        plan = self._plan and {"room_gb": round(self._plan.room / 1e9, 1), "longest": self._plan.longest}
        more = {"digests": self._identity.digests, "ranks": self.ranks.size, "plan": plan}
        factors = self.model.architecture.lora_factors(self.model.lora or self.settings.lora).values()
        more["adapts_experts"] = any(factor.experts for pair in factors for factor in pair)
        more["kernels"] = kernels = self.model.report_kernels(self.settings.micro_batch_tokens)
        self._say(in_a_line(kernels))
        self._records.begin(self.kind, self.settings, log, **more, changes=self.counters.get("changes", []))

    def _say(self, text: str) -> None:
        if self.ranks.is_first:
            notice(text)


def _agrees(part: Mapping[str, Any], whole: Mapping[str, Any]) -> bool:
    return all(whole.get(key) == value for key, value in part.items())
