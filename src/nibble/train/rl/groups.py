"""Groups of scored episodes: drawing them, and refilling uniform ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nibble.data.template import Template
from nibble.model.language_model import LanguageModel
from nibble.sampling import Rollout, Sampler, Sampling
from nibble.sampling.background import BackgroundSampler, Pending
from nibble.sampling.stops import StopStrings
from nibble.system.progress import notice
from nibble.system.seeds import derive_seed
from nibble.system.stopwatch import Stopwatch
from nibble.tasks import Prompt, Task
from nibble.tasks.environment import EpisodicTask, Start
from nibble.train.order import take
from nibble.train.rl.episode import Episode, Rules
from nibble.train.rl.episodes import Episodes
from nibble.train.rl.trajectory import Group
from nibble.train.settings import RlSettings

SEEDS = 2**31  # NumPy's `seed` and many a simulator take no more.
LATE = (
    "Some episodes were slow, and the others went on without them. Such a run repeats only up to rounding; "
    "a larger patience_seconds makes it exact."
)


class Player:
    """The policy set to a task."""

    def __init__(
        self,
        sampler: Sampler,
        template: Template,
        task: Task | EpisodicTask,
        settings: RlSettings,
        model: LanguageModel,
        prompts: Sequence[Prompt] = (),
        held_out: Sequence[Prompt] = (),
    ) -> None:
        """`draw` goes through `prompts`, which are all of the task's unless given."""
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
        self.prompts, self.held_out = prompts or task.prompts, held_out
        self._longest = settings.longest(model.architecture.max_positions)
        self._said_late = False
        self.is_episodic = isinstance(task, EpisodicTask)

    def play(
        self,
        prompts: Sequence[Prompt],
        count: int,
        seed: int,
        greedy: bool = False,
        drawn: list[list[Rollout]] | None = None,
    ) -> list[Group]:
        """`drawn` are the answers, if they were drawn ahead."""
        sampling = replace(self.sampling, temperature=0.0) if greedy else self.sampling
        if isinstance(self.task, EpisodicTask):
            return self._play_episodes(self.task, prompts, count, sampling, seed)
        return self._answer(self.task, prompts, count, sampling, seed, drawn)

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
            tried_all = (
                len(drawn) >= len(self.prompts) and not self.is_episodic
            )  # There, seeds never run out.
            nothing_left_to_try = tried_all and all(group.solved for group in drawn)
            if len(informative) == settings.groups or nothing_left_to_try:
                break
        return drawn, (informative if settings.dynamic_sampling and informative else drawn[: settings.groups])

    def start_draw(self, groups_so_far: int) -> Pending:
        """The rollouts that `draw` would begin with, from the weights as they are now."""
        prompts, seed = self._next(groups_so_far, self.settings.groups)
        assert not isinstance(self.task, EpisodicTask)
        is_over = partial(self._is_over, self.task, prompts) if self.task.ends_early else None
        request = self._encode(prompts), self.settings.group_size, self.sampling, seed, is_over
        with self.stopwatch.timing("sampling"):
            if isinstance(self.sampler, BackgroundSampler):
                return self.sampler.start(*request)
            drawn = self.sampler.sample(*request)
        return lambda: drawn

    def _answer(
        self,
        task: Task,
        prompts: Sequence[Prompt],
        count: int,
        sampling: Sampling,
        seed: int,
        drawn: list[list[Rollout]] | None,
    ) -> list[Group]:
        encoded, is_over = self._encode(prompts), partial(self._is_over, task, prompts)
        with self.stopwatch.timing("sampling"):
            drawn = drawn or self.sampler.sample(
                encoded, count, sampling, seed, is_over if task.ends_early else None
            )
        groups = []
        for number, (prompt, rollouts) in enumerate(zip(prompts, drawn, strict=True)):
            samples = [rollout.tokens for rollout in rollouts]
            texts = [
                sampling.cut(self.template.decode(tokens, task.sees_special_tokens)) for tokens in samples
            ]
            # One rank scores, because a user's reward may not give the same answer twice.
            with self.stopwatch.timing("reward"):
                scores = self.ranks.from_first(partial(task.score, prompt, texts, samples))
            cut = [not (sampling.has_stopped(t) or is_over(number, t)) for t in samples]
            groups.append(Group.of_answers(prompt, encoded[number], rollouts, texts, scores, cut))
        return groups

    def _play_episodes(
        self, task: EpisodicTask, prompts: Sequence[Prompt], count: int, sampling: Sampling, seed: int
    ) -> list[Group]:
        rules = Rules(
            self.template, sampling, self.settings.max_turns, self._longest, task.sees_special_tokens
        )
        starts = [Start(prompt, derive_seed("start", seed, n) % SEEDS) for n, prompt in enumerate(prompts)]
        episodes = [
            Episode(n, starts[n // count], derive_seed("luck", seed, n), rules)
            for n in range(len(starts) * count)
        ]
        asker = Episodes(task, episodes, self.settings.patience_seconds)
        with self.stopwatch.timing("sampling"):
            self.sampler.converse(asker, len(episodes), self._longest)
        if asker.was_late and self.settings.patience_seconds and not self._said_late:
            self._said_late = True
            notice(LATE)

        def judge(number: int) -> Group:
            members = episodes[number * count : (number + 1) * count]
            judged = task.judge(prompts[number], [episode.played for episode in members])
            return Group(
                prompts[number], [e.trajectory(*each) for e, each in zip(members, judged, strict=True)]
            )

        with self.stopwatch.timing("reward"):
            return self.ranks.from_first(lambda: list(map(judge, range(len(prompts)))))

    def _next(self, place: int, groups: int) -> tuple[list[Prompt], int]:
        seed = self.settings.seed
        return take(self.prompts, place, groups, seed), derive_seed("rollouts", seed, place)

    def _encode(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [self.template.prompt(prompt.messages, prompt.tools) for prompt in prompts]

    def _is_over(self, task: Task, prompts: Sequence[Prompt], number: int, tokens: Sequence[int]) -> bool:
        return task.is_over(prompts[number], self.template.decode(tokens, task.sees_special_tokens))
