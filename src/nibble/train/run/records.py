"""The files that tell of a run: run.json, the log and the episodes. A failure to write them ends no run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from nibble.system import files
from nibble.system.progress import notice
from nibble.system.provenance import provenance
from nibble.train.run import ownership
from nibble.train.run.job import Job
from nibble.train.run.log import as_line
from nibble.train.run.samples import Samples
from nibble.train.settings import TrainSettings

FORMAT_VERSION = 1


class Records:
    def __init__(self, job: Job, samples: Samples) -> None:
        self._job, self._samples, self._file = job, samples, job.out / ownership.LOG
        self._lines: list[str] = []
        self._record: dict[str, Any] = {}
        self._is_behind = False

    @property
    def log(self) -> str:
        return "".join(self._lines)

    def begin(self, kind: str, settings: TrainSettings, log: str, **more: Any) -> None:
        """`log` is that of the steps that are already taken."""
        job, self._lines = self._job, [log]
        self._record = {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "seed": settings.seed,
            "model": job.model,
            "adapter": job.adapter and str(job.adapter),
            "data": job.data and str(job.data),
            "eval_data": job.eval_data and str(job.eval_data),
            "reward": job.reward,
            **({"teacher": job.teacher} if job.teacher else {}),
            **more,
            **provenance(),
            "given": job.given,
            "settings": settings.model_dump(mode="json"),
        }
        files.write_json(job.out / ownership.RECORD, self._record)
        files.write_text(self._file, log)
        if log:  # The file may be of steps after the state.
            self._samples.write()

    def add(self, metrics: Mapping[str, Any]) -> None:
        self._lines.append(as_line(metrics))
        with self._catching_up_later():
            if self._is_behind:
                files.write_text(self._file, self.log)
            else:
                with self._file.open("a", encoding="utf-8") as log:
                    log.write(self._lines[-1])
            self._samples.write()

    def note_early_end(self, step: int) -> None:
        """So that a report does not take the short log for a damaged one."""
        with suppress(OSError):
            files.write_json(self._job.out / ownership.RECORD, self._record | {"ended_by_callback": step})

    @contextmanager
    def _catching_up_later(self) -> Iterator[None]:
        try:
            yield
            self._is_behind = False
        except OSError as error:
            if not self._is_behind:
                file = error.filename or self._file
                notice(
                    f"Warning: {file} cannot be written ({error.strerror}). The run goes on, and tries again."
                )
            self._is_behind = True
