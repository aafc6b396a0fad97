"""The settings of `nibble eval`."""

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from nibble.errors import Refusal
from nibble.tasks.settings import TaskSettings
from nibble.train.order import hold_out, take
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.settings import Count, Fraction, RlSettings

LEAST_SEEDS = 64

_READ = {
    *("seed", "held_out", "max_length", "micro_batch_tokens", "model", "lora", "engine", "scratch_gb"),
    *("template_options", "chat_template", "allow_control_tokens", "group_size", "evaluation_samples"),
    *("temperature", "top_k", "top_p", "min_p", "stop", "max_tokens", "max_turns"),
    *(
        "reward_seconds",
        "solved_reward",
        "too_long",
        "columns",
        "replace_untrained_stop",
        "keep_copies_together",
    ),
    *TaskSettings.model_fields,
}


class EvalSettings(RlCommandSettings):
    """Those of training are known too, so that a run's file of settings serves as it is."""

    group_size: Count = 1
    """Samples to a prompt and seed."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    held_out: Fraction = 0.0
    """Above 0, evaluate only the rows that a run with this `held_out` kept back."""
    max_prompts: PositiveInt | None = None
    """Evaluate at most this many rows. They are the same under every seed."""
    batch_size: Count = 16
    """It is known, so that the file of an SFT run serves too, but it is not read."""

    @property
    def unread(self) -> list[str]:
        return sorted(self.model_fields_set & {*RlSettings.model_fields, "batch_size"} - _READ)

    def chosen(self, keys: np.ndarray) -> list[int]:
        """The places of the rows to evaluate, the same under every seed. `keys` tell their copies."""
        places = list(range(count := len(keys)))
        if self.held_out and not (places := hold_out(keys, [False] * count, self)[1].tolist()):
            raise Refusal(f"held_out={self.held_out} keeps back none of {count}; held_out=0 takes them all")
        if self.max_prompts and self.max_prompts < len(places):
            return take(places, 0, self.max_prompts, seed=0)
        return places

    def groups_a_prompt(self, prompts: int) -> int:
        """Each prompt gets equally many, and each group has a seed of its own."""
        is_given = "evaluation_samples" in self.model_fields_set
        groups = -(-self.evaluation_samples // self.group_size) if is_given else LEAST_SEEDS
        return max(-(-groups // prompts), 1)
