"""The two ways to try a model: it plays a task, or its loss is taken on chats."""

import math
from collections.abc import Sequence
from typing import Protocol

from nibble.api.eval_settings import EvalSettings
from nibble.data import Chat
from nibble.data.template import Template
from nibble.data.tokenizing import tokenize
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.report.comparison import Losses, Measured, Outcome, Rewards, Unit
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.system.progress import progress
from nibble.system.seeds import derive_seed
from nibble.tasks import Task
from nibble.tasks.environment import EpisodicTask, Messages
from nibble.train.rl.groups import Player
from nibble.train.rl.prompts import check_prompts
from nibble.train.rl.trajectory import Group, Trajectory
from nibble.train.sft.losses import chat_losses

EPISODES_A_DRAW = 256


class Trial(Protocol):
    """Made before a weight is read, so that it can refuse early."""

    def measure(self, model: LanguageModel, title: str) -> Measured: ...


class TaskTrial:
    def __init__(self, task: Task | EpisodicTask, settings: EvalSettings, template: Template) -> None:
        if isinstance(task, EpisodicTask) and task.has_tools:
            template.require_calls()
        self._task, self._settings, self._template = task, settings, template
        self._prompts = settings.chosen(task.prompts)

    def measure(self, model: LanguageModel, title: str) -> Rewards:
        task, settings, size = self._task, self._settings, self._settings.group_size
        check_prompts(task, self._template, settings, model.architecture.max_positions)
        task.remember_in({})
        task.begin_step(settings.steps, settings.steps, 1.0)  # A reward on a schedule is as it ends.
        sampler = EmbeddedSampler(model, settings.scratch_gb, settings.engine)
        player = Player(sampler, self._template, task, settings, model)
        repeats = settings.groups_a_prompt(len(self._prompts))
        prompts, stride = [p for p in self._prompts for _ in range(repeats)], max(EPISODES_A_DRAW // size, 1)
        units: list[Unit] = []
        with progress(title, len(prompts)) as advance:
            for start in range(0, len(prompts), stride):
                # Training derives its seeds under other names, so none of these was trained on.
                seed = derive_seed("eval", settings.seed, start)
                groups = player.play(prompts[start : start + stride], size, seed)
                units += map(_unit, groups)
                advance(len(groups))
        if len(self._prompts) == 1:
            by_seed = [Unit(f"{u.name}, start {n}", u.question, u.groups) for n, u in enumerate(units, 1)]
            return Rewards(by_seed, "seeds")
        shares = [units[start : start + repeats] for start in range(0, len(units), repeats)]
        by_prompt = [Unit(us[0].name, us[0].question, [u.groups[0] for u in us]) for us in shares]
        return Rewards(by_prompt, "prompts")


class ChatTrial:
    def __init__(self, chats: Sequence[Chat], settings: EvalSettings, template: Template) -> None:
        tokenized = dict(zip(map(id, chats), tokenize(template, chats), strict=True))
        if not (usable := [chat for chat in chats if tokenized[id(chat)]]):
            raise Refusal("the data has no assistant token to take a loss on")
        self._settings, self._chats = settings, settings.chosen(usable)
        self._examples = [tokenized[id(chat)] for chat in self._chats]

    def measure(self, model: LanguageModel, title: str) -> Losses:
        longest = self._settings.longest(model.architecture.max_positions)
        for chat, examples in zip(self._chats, self._examples, strict=True):
            if (length := max(len(e.prompt) + len(e.completion) for e in examples)) > longest:
                raise Refusal(
                    f"{chat.origin} has {length} tokens, over {longest}, "
                    "the lesser of max_length and the model's own limit"
                )
        tokens = [sum(example.trained for example in examples) for examples in self._examples]
        with progress(title, sum(tokens)) as advance:
            losses = chat_losses(model, self._examples, self._settings.micro_batch_tokens, advance)
        if not math.isfinite(sum(losses)):
            raise Refusal(f"the loss of {title} is not finite; check the base with `nibble inspect`")
        names, questions = [c.origin for c in self._chats], [_question(c.messages) for c in self._chats]
        return Losses(names, questions, losses, tokens)


def _unit(group: Group) -> Unit:
    question = _question(group.trajectories[0].turns[0].seen)
    return Unit(group.prompt.name, question, [list(map(_outcome, group.trajectories))])


def _outcome(trajectory: Trajectory) -> Outcome:
    turns, tokens = len(trajectory.turns), len(trajectory.tokens)
    return Outcome(trajectory.score, trajectory.cut_by, turns, tokens, trajectory.text)


def _question(messages: Messages) -> str:
    return next((str(message["content"]) for message in reversed(messages) if message["role"] == "user"), "")
