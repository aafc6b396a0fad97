"""From prompts to text: what `generate` and a model's `sample` are asked, and what they answer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeFloat

from nibble.data.settings import TemplateSettings
from nibble.errors import Refusal
from nibble.model.settings import ModelSettings
from nibble.sampling import Rollout, Sampling
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.settings import Cuts
from nibble.system.progress import notice

if TYPE_CHECKING:
    from nibble.data.template import Template
    from nibble.sampling.engine.sampler import EmbeddedSampler

Count = Annotated[int, Field(ge=1, le=2**24)]


class GenerateOptions(TemplateSettings):
    """What `generate` takes beyond its named arguments."""

    model: ModelSettings = ModelSettings()
    engine: EngineSettings = EngineSettings()


class GenerateSettings(Cuts, GenerateOptions):
    samples: Count
    temperature: NonNegativeFloat
    max_tokens: Count
    seed: int


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[int]
    """With the stop token, if one was sampled."""
    logprobs: list[float]
    """Of each of `tokens`, under the distribution that was sampled. A greedy one's are at temperature 1."""
    prompt_tokens: list[int]
    stopped: bool
    """It ended by itself, and not at `max_tokens`."""


def read_conversations(prompts: Any) -> list[list[Mapping[str, Any]]]:
    if not _is_list(prompts) or not (prompts := list(prompts)):
        raise Refusal(f"generate needs a list of prompts, not {prompts!r:.60}")
    return [read_conversation(prompt, number) for number, prompt in enumerate(prompts, 1)]


def read_conversation(prompt: Any, number: int) -> list[Mapping[str, Any]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not _is_list(messages) or not (messages := list(messages)) or not all(map(_is_message, messages)):
        wanted = 'text, or a list of {"role": ..., "content": ...}'
        raise Refusal(f"prompt {number} must be {wanted}, not {prompt!r:.60}")
    return messages


def sample(
    sampler: "EmbeddedSampler", template: "Template", prompts: list[list[int]], asked: GenerateSettings
) -> list[list[Sample]]:
    positions = sampler.engine.model.architecture.max_positions
    rooms = [int(min(positions - len(prompt), asked.max_tokens)) for prompt in prompts]
    if min(rooms) < 1:
        number = rooms.index(min(rooms))
        raise Refusal(
            f"prompt {number + 1} has {len(prompts[number]):,} tokens, "
            f"and the model has {positions:,} positions"
        )
    sampling = replace(Sampling.of(asked, template), max_tokens=max(rooms))
    is_over = None if min(rooms) == max(rooms) else lambda number, tokens: len(tokens) >= rooms[number]
    groups = sampler.sample(prompts, asked.samples, sampling, asked.seed, is_over)
    ended = [
        not sampling.has_stopped(rollout.tokens)
        for room, group in zip(rooms, groups, strict=True)
        for rollout in group
        if room < asked.max_tokens
    ]
    if any(ended):
        notice(f"Warning: the model's last position, {positions:,}, cut off {sum(ended):,} of the answers.")

    def described(prompt: list[int], rollout: Rollout) -> Sample:
        text, stopped = sampling.cut(template.decode(rollout.tokens)), sampling.has_stopped(rollout.tokens)
        return Sample(text, rollout.tokens, rollout.logprobs, list(prompt), stopped)

    return [[described(prompt, one) for one in group] for prompt, group in zip(prompts, groups, strict=True)]


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
