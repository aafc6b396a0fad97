"""How every run comes by its trainer."""

from functools import partial

from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data.template import Template
from nibble.model.families import read_architecture
from nibble.model.load import load_model
from nibble.train.budget import Plan
from nibble.train.compiling import compile_ahead
from nibble.train.optimizer import Optimizer
from nibble.train.run.job import Job
from nibble.train.settings import TrainSettings
from nibble.train.trainer import Trainer


def length_limits(job: Job, plan: Plan | None) -> tuple[int, int | None]:
    """The most tokens in a sequence, by the model and by the memory."""
    architecture = read_architecture(read_json(locate(job.model) / CONFIG))
    return architecture.max_positions, plan.longest if plan else None


def open_trainer(
    job: Job, settings: TrainSettings, template: Template, plan: Plan | None, longest: int
) -> Trainer:
    """If a sequence of `longest` tokens or the saves would not fit, it refuses before a weight is read."""
    if plan:
        plan.require_room(settings, longest)
    held = plan.placing(settings.model) if plan else settings.model
    rehearse = partial(compile_ahead, settings, template, longest, job.sampler is None, plan)
    model = load_model(job.model, job.adapter, held, settings.lora, settings.seed, rehearse)
    return Trainer(Optimizer(model, settings), plan, template)
