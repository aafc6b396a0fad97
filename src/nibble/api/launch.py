"""From a job and its files to a run, with every check that can be made before a weight is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibble.api import hub
from nibble.data import Chat
from nibble.data.pairs import Pair
from nibble.data.shelf import Shelf
from nibble.errors import Refusal
from nibble.system.model_places import require_adapter, require_model
from nibble.system.progress import activity, is_first_rank, notice
from nibble.system.records import holds_record, require_replaceable, write_record
from nibble.tasks import Task
from nibble.tasks.environment import EpisodicTask
from nibble.tasks.plugins import result_of
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.run.job import Job
from nibble.train.run.stored import given
from nibble.train.run.trackers import require_trackers
from nibble.train.settings import DistillSettings, DpoSettings, SftSettings, TrainSettings

if TYPE_CHECKING:
    from nibble.memory.run import RunPlan


def launch_sft(job: Job, chats: Sequence[Chat], settings: SftSettings) -> None:
    job, settings, memory = _planned(job, settings)
    with activity("starting torch and Megatron"):
        from nibble.train.sft.loop import train_sft

    with _pushing(job, "sft", settings):
        train_sft(job, chats, settings, memory)


def launch_dpo(job: Job, pairs: Shelf[Pair], settings: DpoSettings) -> None:
    job, settings, memory = _planned(job, settings)
    with activity("starting torch and Megatron"):
        from nibble.train.dpo.loop import train_dpo

    with _pushing(job, "dpo", settings):
        train_dpo(job, pairs, settings, memory)


def launch_distill(job: Job, rows: Shelf[Any], settings: DistillSettings) -> None:
    if job.teacher and job.out.resolve() in Path(job.teacher).resolve().parents:
        raise Refusal(f"the run would overwrite its teacher, {job.teacher}; choose another --out")
    job, settings, memory = _planned(job, settings)
    with activity("starting torch and Megatron"):
        from nibble.train.distill.loop import train_distill

    with _pushing(job, "distill", settings):
        train_distill(job, rows, settings, memory)


def launch_rl(
    job: Job, task: Task | EpisodicTask, settings: RlCommandSettings, result_path: Path | None = None
) -> dict[str, Any]:
    """A task that makes a file of its last greedy answer writes it to `result_path`, or else in the run."""
    if settings.epochs and not job.data:
        raise Refusal("epochs counts passes over --data, and this run has none; set steps instead")
    if settings.lora.dropout:
        raise Refusal(
            "RL must score the very policy that sampled, so it takes no lora.dropout; leave that out"
        )
    if settings.min_p and job.sampler:
        raise Refusal("min_p is for the embedded sampler; with --sampler, use top_p or top_k")
    job, settings, memory = _planned(job, settings)
    with activity("starting torch and Megatron"):
        from nibble.train.rl.loop import train_rl
        from nibble.train.rl.sampling import check_sampler
        from nibble.train.run.ownership import require_own

    require_own(job, "rl", keeps_adapters=bool(settings.keep_every))
    result = result_of(job.reward)
    if result and result_path:
        require_replaceable(result_path, holds_record(result_path, result.keys))
    check_sampler(job, settings.model_copy(update={"lora": memory.lora}))
    with _pushing(job, "rl", settings):
        evaluation = train_rl(job, task, settings, memory)
    if result and is_first_rank():
        path = result_path or job.out / result.name
        write_record(path, result.make(task, evaluation["greedy"]["text"]))
        notice(result.notice.format(path=path))
    return evaluation


@contextmanager
def _pushing(job: Job, kind: str, settings: TrainSettings) -> Iterator[None]:
    repository = hub.open_repository(settings) if settings.push_to_hub and is_first_rank() else None
    yield
    if repository:
        hub.push(job, kind, repository)


def _planned[S: TrainSettings](job: Job, settings: S) -> tuple[Job, S, "RunPlan"]:
    """With what the memory plan decides."""
    if job.adapter:
        require_adapter(job.adapter)
    if job.out.exists() and not job.out.is_dir():
        raise Refusal(f"--out must be a folder, and {job.out} is a file")
    if job.adapter and job.out.resolve() in job.adapter.resolve().parents:
        raise Refusal(f"the run would overwrite its starting adapter, {job.adapter}; choose another --out")
    if job.eval_data and settings.held_out and "held_out" in settings.model_fields_set:
        raise Refusal("both eval_data and held_out are given; with eval_data, no row of the data is held out")
    require_trackers(settings)
    require_model(job.model)
    with activity("planning the memory"):
        from nibble.memory.run import RunPlan

        plan = RunPlan(job, settings)
    job = replace(job, given=tuple(given(settings)))
    return job, settings.model_copy(update={"micro_batch_tokens": plan.micro_batch_tokens}), plan
