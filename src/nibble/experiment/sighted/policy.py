"""A model's greedy games, played as RL plays them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from nibble.data.template import Template
from nibble.experiment.settings import TrialSettings
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.tasks import Prompt
from nibble.tasks.mario.sighted import SightedMario
from nibble.tasks.user.episodic import EnvironmentTask
from nibble.tasks.user.source import UserCode
from nibble.train.rl.groups import Collector
from nibble.train.rl.trajectory import Trajectory
from nibble.train.settings import RlSettings

LONGEST_TURN = 256  # Tokens of its prompt.


def play_policy(
    base: str,
    adapter: Path | None,
    template: Template,
    rows: Sequence[Mapping[str, Any]],
    settings: TrialSettings,
) -> list[Trajectory]:
    model = load_model(base, adapter, settings.model, LoraSettings(dtype="fp32") if adapter else None)
    rules = RlSettings(
        max_tokens=settings.max_tokens,
        max_turns=settings.max_turns,
        max_length=LONGEST_TURN + settings.max_tokens,
    )
    prompts = [Prompt(str(row), (), row) for row in rows]
    with closing(EnvironmentTask([UserCode.open(SightedMario)], (), None, prompts)) as task:
        collector = Collector(EmbeddedSampler(model), template, task, rules, model)
        return [group.trajectories[0] for group in collector.play(prompts, 1, settings.seed, greedy=True)]
