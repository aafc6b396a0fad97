"""The sampler that a job asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

from nibble.sampling import Sampler
from nibble.sampling.sglang.session import check_sglang, open_sglang
from nibble.sampling.speculative import SpeculativeSampler, obstacle
from nibble.system.progress import notice
from nibble.train.run.job import Job
from nibble.train.settings import RlSettings
from nibble.train.trainer import Trainer


def check_sampler(job: Job, settings: RlSettings) -> None:
    """For before the model is loaded, which can take many minutes."""
    if job.sampler is not None:
        check_sglang(job.sampler, job.model, settings.lora, settings.sglang)


@contextmanager
def open_sampler(
    job: Job, trainer: Trainer, settings: RlSettings, is_episodic: bool = False
) -> Iterator[Sampler]:
    unsuited = "--sampler" if job.sampler else "an environment" if is_episodic else obstacle(trainer.model)
    if settings.speculative and unsuited and trainer.model.ranks.is_first:
        notice(f"Speculative decoding is off, since it does not serve {unsuited}.")
    if settings.speculative and not unsuited:
        yield SpeculativeSampler(trainer.model, settings.scratch_gb)
    elif job.sampler is None:
        trainer.sampler.engine.keep_routes()
        yield trainer.sampler
    else:
        with open_sglang(job.sampler, trainer.model, job.model, settings.sglang, job.out) as sampler:
            yield sampler
