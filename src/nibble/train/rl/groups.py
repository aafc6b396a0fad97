"""Groups of scored episodes: sampling them, and refilling uniform ones."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from nibble.data.lengths import Limit
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.sampling import Rollout, Sampler, Sampling
from nibble.sampling.background import BackgroundSampler
from nibble.system.progress import activity, notice
from nibble.system.seeds import derive_seed
from nibble.system.stopwatch import Stopwatch
from nibble.tasks import Dropped, Fallible, Prompt, Task
from nibble.tasks.environment import EpisodicTask, Start
from nibble.train.order import take
from nibble.train.rl.agent import AgentEpisode
from nibble.train.rl.company import with_company
from nibble.train.rl.episode import Episode, Rules
from nibble.train.rl.episodes import Episodes
from nibble.train.rl.failures import Failures
from nibble.train.rl.metrics import scored
from nibble.train.rl.patience import Patience
from nibble.train.rl.scoring import AnswerScoring, EpisodeScoring
from nibble.train.rl.trajectory import Group, Judged
from nibble.train.settings import RlSettings

SEEDS = 2**31  # NumPy's `seed` and many a simulator take no more.
USUAL_GROUP_SIZE = 8

Sampled = list[list[Rollout]]
Ahead = Sequence[list[Rollout] | Judged]
"""For each prompt of a round that was made ahead, its answers or its episodes."""


class Collector:
    """Collects groups of scored rollouts: the sampler answers, and the task scores."""

    def __init__(
        self,
        sampler: Sampler,
        template: Template,
        task: Task | EpisodicTask,
        settings: RlSettings,
        model: LanguageModel,
        prompts: Sequence[Prompt] = (),
        held_out: Sequence[Prompt] = (),
        limit: Limit | None = None,
    ) -> None:
        """`sample_step` goes through `prompts`, which are all of the task's unless given.

        Episodes are cut at the `limit`, which is otherwise that of the settings and the model.
        """
        self.sampler, self.template, self.task, self.settings = sampler, template, task, settings
        self.ranks = model.ranks
        self.sampling = Sampling.of(settings, template, task.sees_special_tokens)
        self.stopwatch = Stopwatch()
        self.prompts, self.held_out = prompts or task.prompts, held_out
        self._limit, self._has_said_cut = limit or Limit(settings, model.architecture.max_positions), False
        if isinstance(task, EpisodicTask):
            on_cpu, on_server = self.ranks.device.type == "cpu", isinstance(sampler, BackgroundSampler)
            self._patience = Patience(task, settings, on_cpu, on_server)
        self.is_episodic = isinstance(task, EpisodicTask)
        self._failures = Failures(task, settings.max_failure_share) if isinstance(task, Fallible) else None
        # A reward may need a whole group, as one that takes a deviation does. It then gets a lone sample
        # again among so many others, which are sampled as in training and then forgotten.
        self._others = (settings.group_size if settings.group_size > 1 else USUAL_GROUP_SIZE) - 1
        self._others_sampling = replace(self.sampling, temperature=settings.temperature or 1.0)

    @property
    def can_fail(self) -> bool:
        return self._failures is not None

    @property
    def retries(self) -> int:
        return self.task.retries if isinstance(self.task, Fallible) else 0

    def play(
        self, prompts: Sequence[Prompt], count: int, seed: int, greedy: bool = False, may_stop: bool = True
    ) -> list[Group]:
        """A group for each prompt, though failures may have emptied it. If those persist, it `may_stop`."""
        groups = self._play(
            prompts, count, replace(self.sampling, temperature=0.0) if greedy else self.sampling, seed
        )
        if may_stop:
            self._observe(groups)
        return groups

    def sample_step(self, groups_so_far: int, ahead: Ahead | None = None) -> tuple[list[Group], list[Group]]:
        """A step's groups: all that were sampled, and those to train on. `ahead` is from `start_sampling`.

        Dynamic sampling replaces uniform groups, in at most `max_draws` rounds. Then the step makes do with
        what it has: the informative groups, or failing any, the first round. Dropped groups are among the
        sampled. A round of nothing else is made up for in the same way, and may leave none to train on.
        """
        settings = self.settings
        sampled: list[Group] = []
        informative: list[Group] = []
        for _ in range(settings.max_draws):
            prompts, seed = self._next(groups_so_far + len(sampled), settings.groups - len(informative))
            sampled += self._play(
                prompts, settings.group_size, self.sampling, seed, None if sampled else ahead
            )
            informative = [group for group in sampled if not group.uniform]
            # An environment's seeds never run out.
            tried_all = len(sampled) >= len(self.prompts) and not self.is_episodic
            nothing_left_to_try = tried_all and all(group.solved for group in sampled)
            is_enough = (
                len(informative) == settings.groups if settings.dynamic_sampling else bool(scored(sampled))
            )
            if is_enough or nothing_left_to_try:
                break
        self._observe(sampled)
        return sampled, informative if settings.dynamic_sampling and informative else scored(sampled)[
            : settings.groups
        ]

    def start_sampling(self, groups_so_far: int) -> Callable[[], Ahead | None]:
        """The round that `sample_step` would begin with, from the weights as they are now.

        The function that it returns waits for that. It gives None if the round failed in the background.
        """
        prompts, seed = self._next(groups_so_far, self.settings.groups)
        if isinstance(self.task, EpisodicTask):
            return self._start_playing(self.task, prompts, seed)
        is_over = partial(self._is_over, self.task, prompts) if self.task.ends_early else None
        request = self._encode(prompts), self.settings.group_size, self.sampling, seed, is_over
        with self.stopwatch.timing("sampling"):
            if isinstance(self.sampler, BackgroundSampler):
                return self.stopwatch.timing("sampling")(self.sampler.start(*request))
            sampled = self.sampler.sample(*request)
        return lambda: sampled

    def _start_playing(
        self, task: EpisodicTask, prompts: Sequence[Prompt], seed: int
    ) -> Callable[[], Ahead | None]:
        """A user's code in this process has to stay on its thread, and so cannot run beside the update."""
        count = self.settings.group_size
        if not (isinstance(self.sampler, BackgroundSampler) and task.is_apart):
            groups = self._play(prompts, count, self.sampling, seed)
            return lambda: [Judged(group.trajectories, group.dropped) for group in groups]
        episodes = self._episodes(_starts(prompts, seed), count, self.sampling, seed)
        scoring = EpisodeScoring(task, episodes, _in_groups(episodes, count))
        with self.stopwatch.timing("sampling"):
            asker = Episodes(task, episodes, self._patience, scoring.note_end)
            has_ended = self.sampler.start_conversing(asker, len(episodes))

        def finish() -> Ahead | None:
            with self.stopwatch.timing("sampling"), activity("playing episodes"):
                is_whole = has_ended()
            # The weights have moved, so a refusal now could not save the run. The next step meets it again.
            with suppress(Refusal):
                if is_whole:
                    return [Judged(x.trajectories, x.dropped) for x in self._judge(scoring, episodes)]
            task.close()
            return None

        return finish

    def _play(
        self,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        seed: int,
        ahead: Ahead | None = None,
    ) -> list[Group]:
        try:
            if not isinstance(self.task, EpisodicTask):
                return self._answer(self.task, prompts, count, sampling, seed, cast(Sampled | None, ahead))
            if ahead:
                return [Group(p, *cast(Judged, each)) for p, each in zip(prompts, ahead, strict=True)]
            return self._play_episodes(self.task, prompts, count, sampling, seed)
        except BaseException:
            self.task.close()
            raise

    def _observe(self, groups: Sequence[Group]) -> None:
        if self._failures:
            self.ranks.from_first(partial(self._failures.observe, groups))

    def _answer(
        self,
        task: Task,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        seed: int,
        sampled: Sampled | None,
    ) -> list[Group]:
        encoded = self._encode(prompts)
        is_over = partial(self._is_over, task, prompts) if task.ends_early else None
        scoring = AnswerScoring(
            task, prompts, lambda tokens: sampling.cut(self.template.decode(tokens, task.sees_special_tokens))
        )
        watch = [scoring.watch] if self.can_fail else []
        with self.stopwatch.timing("sampling"), activity("sampling"):
            sampled = sampled or self.sampler.sample(encoded, count, sampling, seed, is_over, *watch)
        # One rank scores, because a user's reward may not give the same answer twice.
        with self.stopwatch.timing("reward"), activity("scoring"):
            results = self.ranks.from_first(partial(scoring.finish, sampled))
        groups = []
        for number, (prompt, rollouts, (texts, scores)) in enumerate(
            zip(prompts, sampled, results, strict=True)
        ):
            if isinstance(scores, Dropped):
                groups.append(Group(prompt, [], [scores] * count))
                continue
            cut = [
                not (sampling.has_stopped(r.tokens) or (is_over and is_over(number, r.tokens)))
                for r in rollouts
            ]
            groups.append(Group.of_answers(prompt, encoded[number], rollouts, texts, scores, cut))

        def among_others(places: Sequence[int]) -> list[Group]:
            their_seed, their_prompts = derive_seed("others", seed), [prompts[n] for n in places]
            others = self.sampler.sample(
                [encoded[n] for n in places], self._others, self._others_sampling, their_seed
            )
            joined = [sampled[number] + more for number, more in zip(places, others, strict=True)]
            return self._answer(task, their_prompts, 1 + self._others, sampling, their_seed, joined)

        return with_company(groups, among_others) if count == 1 and self.can_fail else groups

    def _play_episodes(
        self, task: EpisodicTask, prompts: Sequence[Prompt], count: int, sampling: Sampling, seed: int
    ) -> list[Group]:
        episodes = self._episodes(starts := _starts(prompts, seed), count, sampling, seed)
        groups = self._converse(task, episodes, _in_groups(episodes, count))

        def among_others(places: Sequence[int]) -> list[Group]:
            size, their_seed = self._others, derive_seed("others", seed)
            others = self._episodes([starts[n] for n in places], size, self._others_sampling, their_seed)
            joined = [[episodes[n], *others[at * size : (at + 1) * size]] for at, n in enumerate(places)]
            return self._converse(task, others, joined)

        return with_company(groups, among_others) if count == 1 else groups

    def _episodes(self, starts: Sequence[Start], count: int, sampling: Sampling, seed: int) -> list[Episode]:
        kind = AgentEpisode if isinstance(self.task, EpisodicTask) and self.task.is_agent else Episode
        rules = Rules(
            self.template, sampling, self.settings.max_turns, self._limit, self.task.sees_special_tokens
        )
        states = [derive_seed("luck", seed, n) for n in range(len(starts) * count)]  # As stored runs name it.
        return [
            kind(n, replace(starts[n // count], random_state=random_state), rules)
            for n, random_state in enumerate(states)
        ]

    def _converse(
        self, task: EpisodicTask, episodes: Sequence[Episode], groups: Sequence[Sequence[Episode]]
    ) -> list[Group]:
        """Plays `episodes`. Any other member of `groups` is over already."""
        scoring = EpisodeScoring(task, episodes, groups)
        asker = Episodes(task, episodes, self._patience, scoring.note_end)
        with self.stopwatch.timing("sampling"), activity("playing episodes"):
            self.sampler.converse(asker, len(episodes), self._limit.tokens)
        return self._judge(scoring, episodes)

    def _judge(self, scoring: EpisodeScoring, episodes: Sequence[Episode]) -> list[Group]:
        if not self._has_said_cut and (why := next(filter(None, (e.outgrew for e in episodes)), None)):
            self._has_said_cut = True
            notice(
                f"Warning: {why}. That episode is cut, and keeps its reward. More like it are only counted."
            )
        with self.stopwatch.timing("reward"), activity("scoring"):
            return self.ranks.from_first(scoring.finish)

    def _next(self, place: int, groups: int) -> tuple[list[Prompt], int]:
        seed = self.settings.seed
        return take(self.prompts, place, groups, seed), derive_seed("rollouts", seed, place)

    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [self.template.with_options(p.options).prompt(p.messages, p.tools) for p in prompts]

    def _is_over(self, task: Task, prompts: Sequence[Prompt], number: int, tokens: Sequence[int]) -> bool:
        return task.is_over(prompts[number], self.template.decode(tokens, task.sees_special_tokens))


def _starts(prompts: Sequence[Prompt], seed: int) -> list[Start]:
    return [Start(prompt, derive_seed("start", seed, n) % SEEDS) for n, prompt in enumerate(prompts)]


def _in_groups(episodes: Sequence[Episode], size: int) -> list[Sequence[Episode]]:
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]
