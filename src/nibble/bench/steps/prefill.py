"""Prefill: one long prompt beside the trainer's forward pass, and the turns of many episodes."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from nibble.bench.steps.workload import GROUP, Shape, seconds
from nibble.data.template import Example
from nibble.model.language_model import LanguageModel
from nibble.sampling import Sampling
from nibble.sampling.engine.core import Engine
from nibble.sampling.engine.pages import pages_to_finish
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.settings import EngineSettings
from nibble.train.batches import micro_batches

TOKENS = 32_000
ROUNDS = 2
GROUPS, PROMPT, TURNS, ACTION, ANSWER = 8, 2000, 10, 128, 600
"""As in the job `rl-agent`."""


def measure(model: LanguageModel, shape: Shape) -> dict[str, Any]:
    tokens = min(TOKENS, model.architecture.max_positions - 1)  # One more is sampled.
    engine, [prompt] = Engine(model, EngineSettings()), shape.tokens(1, tokens)
    [batch] = micro_batches(model, [Example(prompt, [0])] * model.ranks.dp, tokens)

    def prefill() -> float:
        with engine.open(tokens, pages_to_finish(tokens), 1):
            return seconds(partial(_prefill, engine, [prompt]))

    with torch.no_grad():
        forward = [seconds(partial(batch.hidden, model)) for _ in range(1 + ROUNDS)]
    first, *later = (prefill() for _ in range(1 + ROUNDS))
    _episodes(engine, shape, 2)  # To capture their sizes.
    return {
        "tokens": tokens,
        "seconds": round(statistics.median(later), 4),
        "first_seconds": round(first, 1),
        "forward_seconds": round(statistics.median(forward[1:]), 4),
        "episodes": _episodes(engine, shape, TURNS),
    }


def _episodes(engine: Engine, shape: Shape, turns: int) -> dict[str, float] | None:
    """Only prompts and the environment's answers are timed. None if they pass the positions or the cache."""
    count, own = GROUPS * GROUP, (TURNS - 1) * (ACTION + ANSWER)
    if PROMPT + own >= shape.setup.architecture.max_positions:
        return None
    prompts, rests = shape.tokens(GROUPS, PROMPT), shape.tokens(count, own, seed=1)
    pages = GROUPS * pages_to_finish(PROMPT) + count * (pages_to_finish(own) + 4 * TURNS)

    def up_to(length: int) -> None:
        _prefill(engine, [prompts[number // GROUP] + rest[:length] for number, rest in enumerate(rests)])

    with engine.open(PROMPT + own, pages, count):
        assert engine.scheduler
        if engine.scheduler.pages.count < pages:
            return None
        total = seconds(partial(up_to, 0))
        for turn in range(1, turns):
            up_to(turn * (ACTION + ANSWER) - ANSWER)
            total += seconds(partial(up_to, turn * (ACTION + ANSWER)))
    return {"tokens": GROUPS * PROMPT + count * (turns - 1) * ANSWER, "seconds": round(total, 3)}


def _prefill(engine: Engine, prompts: Sequence[Sequence[int]]) -> None:
    for prompt in prompts:
        engine.submit(Request(prompt, Sampling(1, frozenset()), 0))
    while engine.busy:
        engine.step()
