"""The RL loop: sample groups, score them, update. GRPO and DAPO are settings of it."""

from contextlib import closing
from functools import partial
from typing import Any

from nibble.checkpoint import locate
from nibble.tasks import Task
from nibble.tasks.environment import EpisodicTask
from nibble.train.budget import Plan
from nibble.train.opening import length_limits, open_trainer
from nibble.train.rl import lag
from nibble.train.rl.best import Best
from nibble.train.rl.groups import Collector
from nibble.train.rl.journal import Journal
from nibble.train.rl.own_loss import OwnLoss
from nibble.train.rl.prompts import RlData
from nibble.train.rl.sampling import open_sampler
from nibble.train.rl.update import Policy
from nibble.train.run.folder import Inputs, Run
from nibble.train.run.identity import digest
from nibble.train.run.job import Job
from nibble.train.settings import RlSettings
from nibble.train.template import training_template


def train_rl(
    job: Job, task: Task | EpisodicTask, settings: RlSettings, plan: Plan | None = None
) -> dict[str, Any]:
    """Returns what it writes to evaluation.json."""
    loss = OwnLoss(given) if (given := job.loss or settings.loss) else None
    template = training_template(locate(job.model), settings)
    is_episodic = isinstance(task, EpisodicTask)
    if isinstance(task, EpisodicTask) and task.has_tools:
        template.require_calls()
    data = RlData(task, template, settings, *length_limits(job, plan))
    settings = settings.filling_steps(len(data.prompts)) if job.data else settings
    settings = settings.lasting(len(data.prompts), settings.groups)
    trainer = open_trainer(job, settings, template, plan, data.longest)
    digests = {"the data": data.digest, "the reward": digest(task.source_digest)}
    digests |= {"the loss": digest(loss.digest)} if loss else {}
    run = Run("rl", job, trainer, Inputs(digests, len(data.prompts)))
    policy = Policy(trainer, settings, loss)
    with run, open_sampler(job, trainer, settings, is_episodic) as sampler, closing(task):
        sampler.publish(run.step)
        collector = Collector(
            sampler, template, task, settings, trainer.model, data.prompts, data.held_out, data.limit
        )
        journal = Journal(run, collector, Best(run))
        run.train(partial(take_step, collector, policy, journal))
        return journal.close()


def take_step(collector: Collector, policy: Policy, journal: Journal, step: int) -> dict[str, Any]:
    """Every metric is of the weights that the step began with, or under a lag, that sampled its rollouts."""
    journal.begin(step)
    sampled, kept = collector.sample_step(journal.groups, journal.sampled_ahead)
    ahead = lag.sample_ahead(collector, journal.groups + len(sampled)) if collector.settings.max_lag else None
    metrics = journal.score(step, sampled)
    with collector.stopwatch.timing("update"):
        metrics |= policy.update(step, kept) if kept else {}
        collector.sampler.publish(step)
    if ahead:
        metrics |= journal.keep_ahead(ahead(), lag.mean_lag(kept, step - 1))
    return metrics | journal.describe(step, sampled)
