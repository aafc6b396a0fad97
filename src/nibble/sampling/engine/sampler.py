"""The engine as RL's `Sampler`: groups of rollouts, dealt to the data-parallel ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.sampling import Answer, Asker, IsOver, Question, Rollout, Sampling, Watch, check_prompt
from nibble.sampling.engine.core import Engine, Finished
from nibble.sampling.engine.pages import Reservations, pages_to_finish
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.engine.sizes import pages_to_sample

STEPS_BETWEEN_EXCHANGES = 8
FIRST_LENGTH = 16384


class EmbeddedSampler:
    def __init__(
        self, model: LanguageModel, scratch_gb: float = 1.0, settings: EngineSettings | None = None
    ) -> None:
        self.ranks, self.replica = model.ranks, model.replica
        self.engine = Engine(model, settings or EngineSettings(), scratch_gb)

    def publish(self, version: int) -> None:
        self.engine.publish(version)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
        watch: Watch | None = None,
    ) -> list[list[Rollout]]:
        for prompt in prompts:  # Other replicas' too, so that all refuse together.
            check_prompt(prompt, self.engine.model.architecture.vocabulary)
        engine, total = self.engine, len(prompts) * count
        # Neighbours stay together, so that few groups' prompts are computed on more than one rank.
        size = -(-total // self.ranks.dp)
        shares = [range(total)[rank * size : (rank + 1) * size] for rank in range(self.ranks.dp)]

        def pages(share: range) -> int:
            lengths = [len(prompt) for prompt in {tuple(prompts[n // count]) for n in share}]
            return pages_to_sample(lengths, len(share), sampling.max_tokens, engine.settings.seats)

        sampled: dict[Request, Rollout] = {}
        with engine.open(max(map(len, prompts)) + sampling.max_tokens - 1, max(map(pages, shares)), size):
            uniforms_NL = uniforms(seed, total, sampling.max_tokens)
            mine = [
                Request(
                    prompts[n // count], sampling, uniforms_NL[n], is_over and partial(is_over, n // count)
                )
                for n in shares[self.replica.number]
            ]
            for request in mine:
                engine.submit(request)
            numbers = dict(zip(mine, shares[self.replica.number], strict=True))
            groups: dict[int, dict[int, Rollout]] = defaultdict(dict)
            while engine.busy:
                sampled.update(finished := engine.step())
                if watch and self.ranks.is_first:
                    for request, rollout in finished:
                        groups[numbers[request] // count][numbers[request]] = rollout
                    whole = [n for n, group in groups.items() if len(group) == count]
                    watch({n: [rollout for _, rollout in sorted(groups.pop(n).items())] for n in whole})
        rollouts = self.replica.join([sampled[request] for request in mine])
        _check_finite(rollouts)
        return [rollouts[start : start + count] for start in range(0, total, count)]

    def converse(self, asker: Asker, episodes: int, longest: int) -> None:
        """An episode stays with one replica, which has the pages of its earlier turns.

        The engine's tables, and an indexer's work, grow with the length that it is opened for. So it is
        opened anew, and reads the episodes again, when one of them has become very long.
        """
        engine, share = self.engine, -(-episodes // self.ranks.dp)
        mine: dict[Request, int] = {}
        finished: Finished = []

        def exchange(answers: Sequence[Answer]) -> tuple[list[Question] | None, list[int]]:
            return self.ranks.from_first(lambda: (asker.exchange(answers), asker.take_ended()))

        (questions, _), length = exchange([]), FIRST_LENGTH
        while questions is not None:
            while length < (needed := min(_length_to_answer(questions), longest)):
                length *= 4
            length = max(engine.longest_that_fits(min(length, longest)), needed)
            # Each turn leaves pages part empty, which counts for much in a short episode.
            pages = pages_to_finish(max(length, min(2 * length, FIRST_LENGTH)))
            with engine.open(length - 1, share * pages, share):
                assert engine.runner and engine.scheduler
                reserved = Reservations(engine.scheduler.pages)
                while questions is not None and min(_length_to_answer(questions), longest) <= length:
                    for each in questions:
                        if each.episode // share == self.replica.number:
                            earlier = reserved.of(each.episode)
                            request = Request(
                                each.tokens, each.sampling, each.seed, None, each.known, earlier
                            )
                            mine[request] = each.episode
                            engine.submit(request)
                        else:  # So that all refuse together.
                            check_prompt(each.tokens, engine.model.architecture.vocabulary)
                    for _ in range(STEPS_BETWEEN_EXCHANGES):
                        finished += engine.step() if engine.busy else []
                        if engine.runner.is_in_long_step:  # The exchange is then free: the GPU has work.
                            break
                    for request, rollout in finished:
                        reserved.keep(mine[request], [*request.tokens, *rollout.tokens])
                    answers = self.replica.join([(mine.pop(each), rollout) for each, rollout in finished])
                    _check_finite([rollout for _, rollout in answers])
                    (questions, ended), finished = exchange(answers), []
                    for episode in ended:
                        reserved.keep(episode, ())
                while questions is not None and engine.busy:
                    finished += engine.step()


def uniforms(seed: int, samples: int, max_tokens: int) -> np.ndarray:
    """The random number that decides each token. Recorded and stored runs were sampled with these."""
    return torch.rand(samples, max_tokens, generator=torch.Generator().manual_seed(seed % 2**64)).numpy()


def _length_to_answer(questions: Sequence[Question]) -> int:
    return max((len(question.tokens) + question.sampling.max_tokens for question in questions), default=0)


def _check_finite(rollouts: Sequence[Rollout]) -> None:
    if not all(math.isfinite(sum(rollout.logprobs)) for rollout in rollouts):
        raise Refusal("the model's logits are not finite; check the base with `nibble inspect`, or lower lr")
