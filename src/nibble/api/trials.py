"""The two ways to try a model: it plays a task, or its loss is taken on chats."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from nibble.api.eval_settings import EvalSettings
from nibble.data import Chat
from nibble.data.chats import shelve_chats
from nibble.data.lengths import Limit
from nibble.data.prompts import shelve_prompts
from nibble.data.shelf import Shelf
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.report.comparison import Losses, Measured, Outcome, Rewards, Unit
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.system.progress import progress
from nibble.system.seeds import derive_seed
from nibble.tasks import Task
from nibble.tasks.environment import EpisodicTask, Messages
from nibble.train.rl.groups import Collector
from nibble.train.rl.prompts import FittedPrompts
from nibble.train.rl.trajectory import Group, Trajectory
from nibble.train.sft.data import FittedChats
from nibble.train.sft.losses import chat_losses

EPISODES_AT_ONCE = 256


class Trial(Protocol):
    """Made before a weight is read, so that it can refuse early."""

    places: list[int]
    """Of the rows that it measures. Those that are too long under another template may be taken out."""

    @property
    def rows(self) -> Shelf[Any]: ...

    def measure(self, model: LanguageModel, title: str) -> Measured: ...


class TaskTrial:
    def __init__(
        self, task: Task | EpisodicTask, settings: EvalSettings, template: Template, limit: Limit
    ) -> None:
        if isinstance(task, EpisodicTask) and task.has_tools:
            template.require_calls()
        self._task, self._settings, self._template, self._limit = task, settings, template, limit
        self.rows = shelve_prompts(task.prompts, isinstance(task, EpisodicTask))
        chosen = settings.chosen(self.rows.keys)
        self._prompts = FittedPrompts(task, self.rows, chosen, template, limit, settings.max_tokens).kept(
            chosen
        )
        self.places = list(self._prompts)

    def measure(self, model: LanguageModel, title: str) -> Rewards:
        task, settings, size = self._task, self._settings, self._settings.group_size
        rows = [self._prompts[place] for place in self.places]
        task.remember_in({})
        task.begin_step(settings.steps, settings.steps, 1.0)  # A reward on a schedule is as it ends.
        sampler = EmbeddedSampler(model, settings.scratch_gb, settings.engine)
        collector = Collector(sampler, self._template, task, settings, model, limit=self._limit)
        repeats = settings.groups_a_prompt(len(rows))
        prompts, stride = [p for p in rows for _ in range(repeats)], max(EPISODES_AT_ONCE // size, 1)
        units: list[Unit] = []
        with progress(title, len(prompts)) as advance:
            for start in range(0, len(prompts), stride):
                # Training derives its seeds under other names, so none of these was trained on.
                seed = derive_seed("eval", settings.seed, start)
                groups = collector.play(prompts[start : start + stride], size, seed)
                units += map(_unit, groups)
                advance(len(groups))
        if len(rows) == 1:
            by_seed = [Unit(f"{u.name}, start {n}", u.question, u.groups) for n, u in enumerate(units, 1)]
            return Rewards(by_seed, "seeds")
        shares = [units[start : start + repeats] for start in range(0, len(units), repeats)]
        by_prompt = [Unit(us[0].name, us[0].question, [u.groups[0] for u in us]) for us in shares]
        return Rewards(by_prompt, "prompts")


class ChatTrial:
    def __init__(
        self, chats: Sequence[Chat], settings: EvalSettings, template: Template, limit: Limit
    ) -> None:
        self._settings, self.rows = settings, shelve_chats(chats)
        if not len(usable_N := self.rows.usable):
            raise Refusal("the data has no assistant token to take a loss on")
        chosen = usable_N[settings.chosen(self.rows.keys[usable_N])]
        self._examples = FittedChats(self.rows, chosen, template, limit).kept(chosen)
        self.places = list(self._examples)

    def measure(self, model: LanguageModel, title: str) -> Losses:
        chats, examples = [self.rows[p] for p in self.places], [self._examples[p] for p in self.places]
        tokens = [sum(example.trained for example in chat) for chat in examples]
        with progress(title, sum(tokens)) as advance:
            losses = chat_losses(model, examples, self._settings.micro_batch_tokens, advance)
        if not math.isfinite(sum(losses)):
            raise Refusal(f"the loss of {title} is not finite; check the base with `nibble inspect`")
        return Losses([c.origin for c in chats], [_question(c.messages) for c in chats], losses, tokens)


def _unit(group: Group) -> Unit:
    question = _question(group.trajectories[0].turns[0].seen) if group.trajectories else ""
    return Unit(group.prompt.name, question, [list(map(_outcome, group.trajectories))])


def _outcome(trajectory: Trajectory) -> Outcome:
    turns, tokens = len(trajectory.turns), len(trajectory.tokens)
    return Outcome(trajectory.score, trajectory.cut_by, turns, tokens, trajectory.text)


def _question(messages: Messages) -> str:
    return next((str(message["content"]) for message in reversed(messages) if message["role"] == "user"), "")
