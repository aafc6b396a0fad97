"""The real sampler, host work included: its time a token, under uneven lengths, and its log-probabilities."""

import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from nibble.bench.steps.floor import Tally
from nibble.bench.steps.workload import GROUP, PROMPT_TOKENS, Shape, seconds
from nibble.data.template import Example
from nibble.model.architecture import EMBEDDING
from nibble.model.language_model import LanguageModel
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.engine.sizes import pages_to_sample
from nibble.train.batches import micro_batches

SHORT, LONG = 32, 96
"""The difference between two runs leaves out the prompts. By SHORT tokens, every row has started."""
ROUNDS = 3
BATCH_SLOTS, REQUESTS, SPREAD = 64, 256, (32, 512)
LORA_DEVIATION = 0.02
"""Of the factor B, times the LoRA's scale."""
LOUDER, FLAT_TEMPERATURE = 2**7, 1e6


def measure(model: LanguageModel, shape: Shape, rate: float) -> dict[str, list[dict[str, Any]]]:
    _update(model, shape, 0)
    timed = EmbeddedSampler(model)
    timed.engine.keep_routes()  # As RL does.
    with independent_rows(model) as sampling:
        entries = [_token(timed, shape, rows, sampling, rate) for rows in shape.recipe.rows]
    if model.ranks.size > 1:  # With absent peers, trainer and sampler add up different parts.
        return {"sampling": entries}
    return {
        "sampling": entries,
        "agreement": _agreement(timed, model, shape),
        "uneven": [_uneven(model, shape)],
    }


@contextmanager
def independent_rows(model: LanguageModel) -> Iterator[Callable[[int], Sampling]]:
    """Gives the sampling for so many tokens. Each row's token is then uniform, and alone decides its experts.

    Left as they are, random weights send the samples of one prompt to much the same few.
    """
    own = model.architecture.vocabulary // model.ranks.tp  # No absent peer embeds the others.
    with louder(model.held[EMBEDDING].parameter):
        yield lambda tokens: Sampling(tokens, frozenset(), FLAT_TEMPERATURE, known_tokens=own)


@contextmanager
def louder(embedding: torch.Tensor) -> Iterator[None]:
    embedding.data *= LOUDER
    try:
        yield
    finally:
        embedding.data /= LOUDER


def _token(
    timed: EmbeddedSampler, shape: Shape, rows: int, sampling: Callable[[int], Sampling], rate: float
) -> dict[str, Any]:
    watched, tally = EmbeddedSampler(model := timed.engine.model), Tally(shape.setup)
    prompts = shape.tokens(rows // GROUP, PROMPT_TOKENS) * model.ranks.dp  # Absent replicas get their share.

    def generate(sampler: EmbeddedSampler, tokens: int) -> Any:
        return partial(sampler.sample, prompts, GROUP, sampling(tokens), 0)

    long, short = (tally.count(watched.engine, generate(watched, tokens)) for tokens in (LONG, SHORT))
    generate(timed, LONG)()
    times = [
        (seconds(generate(timed, LONG)) - seconds(generate(timed, SHORT))) / (LONG - SHORT) * 1e3
        for _ in range(ROUNDS)
    ]
    floor, ms = tally.figures(long - short, PROMPT_TOKENS + LONG, rate), statistics.median(times)
    rounds = [round(time, 3) for time in times]
    return {"rows": rows, "ms": round(ms, 3), "rounds_ms": rounds, **floor, "peers": {}}


def _update(model: LanguageModel, shape: Shape, seed: int) -> None:
    lora = shape.setup.settings.lora
    generator = torch.Generator(model.ranks.device).manual_seed(seed)
    for name, held in model.trainable.items():
        if name.endswith("lora_B"):
            held.parameter.data.normal_(0, LORA_DEVIATION * lora.rank / lora.plain_alpha, generator=generator)


@torch.no_grad()
def _agreement(sampler: EmbeddedSampler, model: LanguageModel, shape: Shape) -> list[dict[str, Any]]:
    """The mean gap to the trainer, beside the trainer's own in other micro-batches and an update's."""
    prompts, entries = shape.tokens(2, PROMPT_TOKENS), []

    def score(examples: list[Example], budget: int) -> torch.Tensor:
        return torch.cat([batch.score().logprobs.cpu() for batch in micro_batches(model, examples, budget)])

    for version in range(2):
        groups = sampler.sample(prompts, GROUP, Sampling(LONG, frozenset()), version)
        pairs = [
            (prompt, rollout) for prompt, group in zip(prompts, groups, strict=True) for rollout in group
        ]
        examples = [Example(prompt, rollout.tokens, rollout.routes) for prompt, rollout in pairs]
        sampled = torch.tensor([p for group in groups for rollout in group for p in rollout.logprobs])
        trained, apart = score(examples, 4096), score(examples, 2 * PROMPT_TOKENS)
        rerouted = score([Example(prompt, rollout.tokens) for prompt, rollout in pairs], 4096)
        _update(model, shape, version + 1)
        sampler.publish(version + 1)
        others = {"sampler": sampled, "other_micro_batches": apart, "next_adapter": score(examples, 4096)}
        entries.append(
            {
                "version": version,
                **{name: round(float((trained - other).abs().mean()), 5) for name, other in others.items()},
                "sampler_without_replay": round(float((rerouted - sampled).abs().mean()), 5),
            }
        )
    return entries


def _uneven(model: LanguageModel, shape: Shape) -> dict[str, Any]:
    """Tokens a second, prompts and the last stragglers included."""
    engine, chance = (
        EmbeddedSampler(model, settings=EngineSettings(seats=BATCH_SLOTS)).engine,
        random.Random(0),
    )
    prompts = shape.tokens(REQUESTS // GROUP, PROMPT_TOKENS)
    pages = pages_to_sample([PROMPT_TOKENS] * len(prompts), REQUESTS, SPREAD[1], BATCH_SLOTS)

    def generate(lengths: list[int]) -> None:
        with engine.open(PROMPT_TOKENS + SPREAD[1], pages):
            for number, length in enumerate(lengths):
                engine.submit(Request(prompts[number // GROUP], Sampling(length, frozenset()), number))
            while engine.busy:
                engine.step()

    for count in (BATCH_SLOTS // 4, BATCH_SLOTS // 2, 2 * BATCH_SLOTS):  # To capture every size.
        generate([2 + number % 8 for number in range(count)])
    cases = {
        "equal": [sum(SPREAD) // 2] * REQUESTS,
        "spread": [chance.randint(*SPREAD) for _ in range(REQUESTS)],
    }
    rates = {
        name: round(sum(lengths) / seconds(partial(generate, lengths))) for name, lengths in cases.items()
    }
    return {"seats": BATCH_SLOTS, "requests": REQUESTS, "lengths": list(SPREAD), "tokens_per_second": rates}
