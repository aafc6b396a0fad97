"""The settings of `nibble eval`. docs/evaluation.md says what each one does."""

from collections.abc import Sequence

from pydantic import NonNegativeFloat, PositiveInt

from nibble.errors import Refusal
from nibble.experiment.settings import RlCommandSettings
from nibble.train.order import Holdable, hold_out, take
from nibble.train.settings import Count, Fraction, RlSettings

LEAST_SEEDS = 64

_READ = {
    *("seed", "held_out", "max_length", "micro_batch_tokens", "model", "lora", "engine", "scratch_gb"),
    *("template_options", "chat_template", "allow_control_tokens", "group_size", "evaluation_samples"),
    *("temperature", "top_k", "top_p", "stop", "max_tokens", "max_turns", "patience_seconds"),
    *("reward_seconds", "solved_reward"),
}


class EvalSettings(RlCommandSettings):
    """Those of training are known too, so that a run's file of settings serves as it is."""

    group_size: Count = 1
    temperature: NonNegativeFloat = 1.0
    held_out: Fraction = 0.0
    max_prompts: PositiveInt | None = None
    batch_size: Count = 16

    @property
    def unread(self) -> list[str]:
        return sorted(self.model_fields_set & {*RlSettings.model_fields, "batch_size"} - _READ)

    def chosen[Row: Holdable](self, rows: Sequence[Row]) -> list[Row]:
        """The same under every seed."""
        count = len(rows)
        if self.held_out and not (rows := hold_out(rows, self.held_out)[1]):
            raise Refusal(f"held_out={self.held_out} keeps back none of {count}; held_out=0 takes them all")
        if self.max_prompts and self.max_prompts < len(rows):
            return take(rows, 0, self.max_prompts, seed=0)
        return list(rows)

    def groups_a_prompt(self, prompts: int) -> int:
        """Each prompt gets equally many, and each group has a seed of its own."""
        is_given = "evaluation_samples" in self.model_fields_set
        groups = -(-self.evaluation_samples // self.group_size) if is_given else LEAST_SEEDS
        return max(-(-groups // prompts), 1)
