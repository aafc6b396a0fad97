"""Groups of scored rollouts: drawing them, refilling uniform ones, and the figures logged about them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean, pstdev
from typing import Any

import torch

from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.sampling import Rollout, Sampler, Sampling
from nibble.sampling.background import BackgroundSampler, Pending
from nibble.sampling.stops import StopStrings
from nibble.system.seeds import derive_seed
from nibble.system.stopwatch import Stopwatch
from nibble.tasks import Prompt, Score, Task
from nibble.train.order import hold_out, take
from nibble.train.rl.objective import is_uniform
from nibble.train.settings import RlSettings


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    prompt_tokens: list[int]
    rollouts: list[Rollout]
    texts: list[str]
    scores: list[Score]
    truncated: list[bool]
    """Which rollouts were cut off at `max_tokens`."""

    @cached_property
    def rewards(self) -> torch.Tensor:
        return torch.tensor([score.reward for score in self.scores], dtype=torch.float64)

    @property
    def uniform(self) -> bool:
        return is_uniform(self.rewards)

    @property
    def solved(self) -> bool:
        return all(score.solved for score in self.scores)

    @property
    def distinct_samples(self) -> int:
        return len({tuple(rollout.tokens) for rollout in self.rollouts})


class Player:
    """The policy set to a task."""

    def __init__(
        self, sampler: Sampler, template: Template, task: Task, settings: RlSettings, model: LanguageModel
    ) -> None:
        self.sampler, self.template, self.task, self.settings = sampler, template, task, settings
        self.ranks = model.ranks
        stop = StopStrings.of(settings.stop, template, task.sees_special_tokens)
        self.sampling = Sampling(
            settings.max_tokens,
            template.stop_tokens,
            settings.temperature,
            settings.top_k,
            settings.top_p,
            stop,
        )
        self.stopwatch = Stopwatch()
        trained, self.held_out = hold_out(task.prompts, settings.held_out)
        self.prompts = trained if self.held_out else task.prompts
        longest = min(settings.max_length, model.architecture.max_positions)
        for prompt in task.prompts:
            if (length := len(self._checked(prompt))) + settings.max_tokens > longest:
                raise Refusal(
                    f"{prompt.name}: {length} prompt tokens and max_tokens={settings.max_tokens} pass "
                    f"{longest}, the lesser of max_length and the model's own limit"
                )

    def _checked(self, prompt: Prompt) -> list[int]:
        try:
            return self.template.prompt(prompt.messages, prompt.tools)
        except Refusal as refusal:
            raise Refusal(f"{prompt.name}: {refusal}") from None

    def play(
        self,
        prompts: Sequence[Prompt],
        count: int,
        seed: int,
        greedy: bool = False,
        drawn: list[list[Rollout]] | None = None,
    ) -> list[Group]:
        """`drawn` are the rollouts, if they were drawn ahead."""
        encoded, is_over = self._encode(prompts), partial(self._is_over, prompts)
        sampling = replace(self.sampling, temperature=0.0) if greedy else self.sampling
        with self.stopwatch.timing("sampling"):
            drawn = drawn or self.sampler.sample(
                encoded, count, sampling, seed, is_over if self.task.ends_early else None
            )
        groups = []
        for number, (prompt, rollouts) in enumerate(zip(prompts, drawn, strict=True)):
            samples = [rollout.tokens for rollout in rollouts]
            texts = [
                sampling.cut(self.template.decode(tokens, self.task.sees_special_tokens))
                for tokens in samples
            ]
            # One rank scores, because a user's reward may not give the same answer twice.
            with self.stopwatch.timing("reward"):
                scores = self.ranks.from_first(partial(self.task.score, prompt, texts, samples))
            truncated = [not (sampling.has_stopped(t) or is_over(number, t)) for t in samples]
            groups.append(Group(prompt, encoded[number], rollouts, texts, scores, truncated))
        return groups

    def draw(
        self, groups_so_far: int, ahead: list[list[Rollout]] | None = None
    ) -> tuple[list[Group], list[Group]]:
        """A step's groups: all that were drawn, and those to train on. `ahead` is from `start_draw`.

        Dynamic sampling replaces uniform groups, in at most `max_draws` draws. Then the step makes do with
        what it has: the informative groups, or failing any, the first draw.
        """
        settings = self.settings
        drawn: list[Group] = []
        informative: list[Group] = []
        for _ in range(settings.max_draws if settings.dynamic_sampling else 1):
            prompts, seed = self._next(groups_so_far + len(drawn), settings.groups - len(informative))
            drawn += self.play(prompts, settings.group_size, seed, drawn=None if drawn else ahead)
            informative = [group for group in drawn if not group.uniform]
            nothing_left_to_try = len(drawn) >= len(self.prompts) and all(group.solved for group in drawn)
            if len(informative) == settings.groups or nothing_left_to_try:
                break
        return drawn, (informative if settings.dynamic_sampling and informative else drawn[: settings.groups])

    def start_draw(self, groups_so_far: int) -> Pending:
        """The rollouts that `draw` would begin with, from the weights as they are now."""
        prompts, seed = self._next(groups_so_far, self.settings.groups)
        is_over = partial(self._is_over, prompts) if self.task.ends_early else None
        request = self._encode(prompts), self.settings.group_size, self.sampling, seed, is_over
        with self.stopwatch.timing("sampling"):
            if isinstance(self.sampler, BackgroundSampler):
                return self.sampler.start(*request)
            drawn = self.sampler.sample(*request)
        return lambda: drawn

    def _next(self, place: int, groups: int) -> tuple[list[Prompt], int]:
        seed = self.settings.seed
        return take(self.prompts, place, groups, seed), derive_seed("rollouts", seed, place)

    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [self.template.prompt(prompt.messages, prompt.tools) for prompt in prompts]

    def _is_over(self, prompts: Sequence[Prompt], number: int, tokens: Sequence[int]) -> bool:
        return self.task.is_over(prompts[number], self.template.decode(tokens, self.task.sees_special_tokens))


def outcome_figures(groups: Sequence[Group]) -> dict[str, Any]:
    scores = [score for group in groups for score in group.scores]
    names = dict.fromkeys(name for score in scores for name in score.figures)
    rewards = [float(score.reward) for score in scores]
    return {
        "reward_mean": fmean(rewards),
        "reward_max": max(rewards),
        "reward_std": pstdev(rewards),
        **{name: fmean(score.figures[name] for score in scores if name in score.figures) for name in names},
    }


def variety_figures(groups: Sequence[Group]) -> dict[str, Any]:
    """What tells one kind of collapse from another."""
    return {
        "distinct_samples": fmean(group.distinct_samples for group in groups),
        "distinct_plans": fmean(len({score.plan for score in group.scores}) for group in groups),
        "distinct_rewards": fmean(1 if group.uniform else len(group.rewards.unique()) for group in groups),
        "groups": len(groups),
        "zero_variance_groups": sum(group.uniform for group in groups),
        "truncated": fmean(cut for group in groups for cut in group.truncated),
        "completion_tokens": fmean(len(rollout.tokens) for group in groups for rollout in group.rollouts),
    }
