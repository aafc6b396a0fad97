"""A conversation with a model, which is loaded once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt

from nibble.api.generation import open_template
from nibble.data.settings import TemplateSettings
from nibble.errors import Refusal
from nibble.model.settings import ModelSettings
from nibble.sampling.generation import Count
from nibble.sampling.settings import Cuts
from nibble.system.progress import notice
from nibble.system.seeds import derive_seed

HALF_A_CHARACTER = "\ufffd"


class ChatSettings(Cuts, TemplateSettings):
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    max_tokens: Count = 1024
    """The most in one answer."""
    seed: NonNegativeInt = 0
    """Decides every random choice."""
    model: ModelSettings = ModelSettings()
    """How the model is held."""


class Outgrown(Refusal):
    """The conversation leaves the model no position for an answer."""


class Conversation:
    def __init__(self, base: str, adapter: Path | None, system: str | None, settings: ChatSettings) -> None:
        from nibble.checkpoint import locate
        from nibble.model.load import load_model
        from nibble.sampling import Sampling
        from nibble.sampling.engine.sampler import EmbeddedSampler

        self._template = template = open_template(locate(base), adapter, settings)
        model = load_model(base, adapter, settings.model)
        self._sampler, self._positions = EmbeddedSampler(model), model.architecture.max_positions
        self._sampling = Sampling.of(settings, template)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._seed, self._answers = settings.seed, 0

    def say(self, text: str, write: Callable[[str], object]) -> None:
        """Gives `write` the answer as it comes, and a new line. If that fails, neither message is kept."""
        question = {"role": "user", "content": text}
        prompt = self._template.prompt([*self._opening, *self._turns, question])
        if (room := int(min(self._positions - len(prompt), self._sampling.max_tokens))) < 1:
            raise Outgrown(
                f"the conversation has {len(prompt):,} tokens, "
                f"and the model has {self._positions:,} positions"
            )
        sampling, written = replace(self._sampling, max_tokens=room), 0

        def stream(_: int, tokens: Sequence[int]) -> bool:
            nonlocal written
            settled = self._template.decode(tokens).rstrip(HALF_A_CHARACTER)
            write(settled[written:])
            written = max(written, len(settled))
            return False

        # The first answer is the one that `generate` gives with this seed.
        seed = derive_seed(self._seed, self._answers) if self._answers else self._seed
        self._answers += 1
        [[rollout]] = self._sampler.sample([prompt], 1, sampling, seed, stream)
        answer = sampling.cut(self._template.decode(rollout.tokens))
        write(answer[written:] + "\n")
        if not sampling.has_stopped(rollout.tokens):
            limit = "max_tokens" if room == self._sampling.max_tokens else "the model's last position"
            notice(f"The answer was cut off at {limit}, after {room:,} tokens.")
        self._turns += [question, {"role": "assistant", "content": answer}]

    def undo(self) -> None:
        del self._turns[-2:]

    def reset(self) -> None:
        self._turns.clear()
