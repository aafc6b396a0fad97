"""Rollouts from a server that is kept at the trainer's weights."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from nibble.checkpoint import for_sglang
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.lora.adapters import extract_adapter
from nibble.sampling import Asker, IsOver, Question, Rollout, Sampling, Watch, check_prompt
from nibble.sampling.background import Pending
from nibble.sampling.sglang.client import Lost
from nibble.sampling.sglang.conversation import OpenTurns
from nibble.sampling.sglang.link import Link
from nibble.sampling.sglang.probe import Probe
from nibble.sampling.sglang.settings import SglangSettings
from nibble.system.seeds import derive_seed

PROBE_TOKENS = 96
PROBE_PROMPT_TOKENS = 32


class SglangSampler:
    """Under torchrun every rank makes the same calls. Only the first has a link."""

    def __init__(self, model: LanguageModel, base: str, settings: SglangSettings, link: Link | None) -> None:
        self.model, self.base, self.settings, self._link = model, base, settings, link
        self._probe: Probe | None = None
        self._served: list[int] | None = None
        self._version = 0

    def publish(self, version: int) -> None:
        """The weights travel with the next request, and only if they have changed."""
        self._version = version

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
        watch: Watch | None = None,
    ) -> list[list[Rollout]]:
        generate = self._generating(prompts, count, sampling, seed, is_over, watch)

        def keep_up_and_generate() -> list[list[Rollout]]:
            self._keep_up(self._proven(prompts[0]))
            return self._ask(generate)

        return self._persist(keep_up_and_generate)

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
    ) -> Pending:
        return self._start(prompts[0], self._generating(prompts, count, sampling, seed, is_over))

    def converse(self, asker: Asker, episodes: int, longest: int) -> None:
        if not (questions := self.model.ranks.from_first(partial(asker.exchange, []))):
            return
        answer = self._answering(asker, questions, episodes)

        def keep_up_and_answer() -> None:
            self._keep_up(self._proven(questions[0].tokens))
            self._ask(answer)

        self._persist(keep_up_and_answer)

    def start_conversing(self, asker: Asker, episodes: int) -> Callable[[], bool]:
        if not (questions := self.model.ranks.from_first(partial(asker.exchange, []))):
            return lambda: True
        finish = self._start(questions[0].tokens, self._answering(asker, questions, episodes))
        return lambda: bool(finish())

    def prove(self, prompt: Sequence[int]) -> Probe:
        """Refuses a server that has another base or drops part of an adapter. `sample` starts with this."""
        return self._persist(lambda: self._proven(prompt))

    def server_version(self) -> str:
        return self._persist(lambda: self._ask(lambda link: str(link.client.info().get("version"))))

    def _start[T](self, prompt: Sequence[int], work: Callable[[Link], T]) -> Callable[[], T | None]:
        self._persist(lambda: self._keep_up(self._proven(prompt)))
        self._ask(lambda link: link.start(work))

        def finish() -> T | None:
            if (result := self._ask(Link.finish)) is None:  # Whatever answers next must prove itself anew.
                self._probe = self._served = None
            return result

        return finish

    def _answering(
        self, asker: Asker, questions: Sequence[Question], episodes: int
    ) -> Callable[[Link], bool]:
        """The first rank's part, as `_generating` is."""
        turns, version = OpenTurns(asker, questions, min(self.settings.in_flight, episodes)), self._version

        def generate(link: Link, question: Question) -> Rollout:
            check_prompt(question.tokens, self.model.architecture.vocabulary)
            rollout = link.client.generate_one(
                question.tokens, question.seed, question.sampling, link.adapter
            )
            return self._accept(rollout, question.sampling, version)

        def answer(link: Link) -> bool:
            turns.answer_all(partial(generate, link))
            return True

        return answer

    def _generating(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None,
        watch: Watch | None = None,
    ) -> Callable[[Link], list[list[Rollout]]]:
        """The first rank's part. It touches no weight and no other rank, so any thread may do it."""
        for prompt in prompts:
            check_prompt(prompt, self.model.architecture.vocabulary)
        rows, version = [prompt for prompt in prompts for _ in range(count)], self._version
        seeds = [derive_seed(seed, number) for number in range(len(rows))]

        def generate(link: Link) -> list[list[Rollout]]:
            groups: dict[int, dict[int, Rollout]] = defaultdict(dict)

            def gather(came: dict[int, Rollout]) -> None:
                for number, rollout in came.items():
                    groups[number // count][number] = self._accept(rollout, sampling, version)
                whole = {n: groups.pop(n) for n in list(groups) if len(groups[n]) == count}
                if watch and not is_over:  # Otherwise they have yet to be cut.
                    watch({n: [group[at] for at in sorted(group)] for n, group in whole.items()})

            sampled = link.client.generate(rows, seeds, sampling, link.adapter, gather)
            if is_over:
                with ThreadPoolExecutor() as pool:  # A task's `is_over` may run a simulator.
                    list(pool.map(_cut, sampled, (partial(is_over, n // count) for n in range(len(sampled)))))
            return [sampled[start : start + count] for start in range(0, len(sampled), count)]

        return generate

    def _accept(self, rollout: Rollout, sampling: Sampling, version: int) -> Rollout:
        self._check_routes(rollout)
        rollout.version, rollout.before_truncation = version, True
        if sampling.stop:  # Where it ends is decided by the trainer's tokenizer.
            _cut(rollout, sampling.stop.are_in)
        return rollout

    def _persist[T](self, work: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return work()
            except Lost as cause:  # Whatever answers next must prove itself anew. The seeds stay the same.
                self._probe = self._served = None
                if (failures := failures + 1) > self.settings.retries:
                    raise Refusal(f"SGLang failed {failures} time(s) in a row; last, {cause}") from None
                self._ask(partial(Link.recover, cause=cause))

    def _proven(self, prompt: Sequence[int]) -> Probe:
        self._probe = self._probe or self._start_probe(prompt[-PROBE_PROMPT_TOKENS:])
        return self._probe

    def _keep_up(self, probe: Probe) -> None:
        weights = self._fingerprint()
        if self.model.ranks.total(torch.tensor([float(weights != self._served)])):
            self._served = None
            self._publish()
            probe.check_present_weights()
            self._served = weights

    def _start_probe(self, prompt: Sequence[int]) -> Probe:
        """The text is one that the base finds natural: its own continuation of a prompt."""
        lora, sampling = self.model.lora, Sampling(PROBE_TOKENS, frozenset())
        assert lora is not None
        self._ask(lambda link: link.check_arguments(lora))
        [text] = self._ask(lambda link: link.client.generate([prompt], [0], sampling, None))
        if max(text.tokens) >= self.model.architecture.vocabulary:
            raise Refusal("SGLang serves another model: it sampled a token that the trainer's does not have")

        def score(adapted: bool) -> Rollout:
            scored = self._ask(
                lambda link: link.client.score(prompt, text.tokens, link.adapter if adapted else None)
            )
            self._check_routes(scored)
            return scored

        probe = Probe(self.model, prompt, score, self.settings.tolerance)
        probe.check_test_adapter(self._publish)
        return probe

    def _publish(self) -> None:
        adapter = extract_adapter(self.model, self.base)
        weights = self.model.architecture.weights
        self._ask(
            lambda link: link.publish(for_sglang.arrange(adapter, lambda m: weights[f"{m}.weight"].shape))
        )

    def _ask[T](self, work: Callable[[Link], T]) -> T:
        def on_the_first_rank() -> T:
            assert self._link is not None
            return work(self._link)

        return self.model.ranks.from_first(on_the_first_rank, Lost)

    def _fingerprint(self) -> list[int]:
        """Sums of the bits. A tensor's version counter would miss a fused optimizer's step."""
        sums = [held.parameter.detach().view(torch.int32).sum() for held in self.model.trainable.values()]
        return torch.stack(sums).tolist()

    def _check_routes(self, rollout: Rollout) -> None:
        """A kernel that routes by itself leaves the record empty. Dense layers' entries mean nothing."""
        if rollout.routes is None or not (experts := self.model.architecture.experts):
            return
        chosen = np.sort(rollout.routes[:, sorted(experts.layers)])
        if ((chosen < 0) | (chosen >= experts.count)).any() or not np.diff(chosen).all():
            raise Refusal(
                f"SGLang's routing does not give each token {experts.topk} of {experts.count} experts; "
                "sglang.replay=false trains without it"
            )


def _cut(rollout: Rollout, is_over: Callable[[Sequence[int]], bool]) -> None:
    """The server cannot ask the task, so it has written on. Once a rollout is over, it stays over."""
    lengths = range(1, len(rollout.tokens))
    length = 1 + bisect_left(lengths, True, key=lambda length: bool(is_over(rollout.tokens[:length])))
    if rollout.routes is not None:
        rollout.routes = rollout.routes[: len(rollout.routes) - len(rollout.tokens) + length]
    del rollout.tokens[length:], rollout.logprobs[length:]
