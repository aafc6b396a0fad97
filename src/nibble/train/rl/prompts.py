"""RL's prompts: those to train on, and those held out."""

from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.tasks import Task
from nibble.tasks.environment import EpisodicTask
from nibble.train.order import hold_out
from nibble.train.settings import RlSettings


class RlData:
    def __init__(
        self, task: Task | EpisodicTask, template: Template, settings: RlSettings, positions: int
    ) -> None:
        check_prompts(task, template, settings, positions)
        trained, self.held_out = hold_out(task.prompts, settings.held_out)
        self.prompts = trained if self.held_out else task.prompts


def check_prompts(
    task: Task | EpisodicTask, template: Template, settings: RlSettings, positions: int
) -> None:
    """Each must leave room for its answer. An episode is cut instead."""
    longest = settings.longest(positions)
    for prompt in () if isinstance(task, EpisodicTask) else task.prompts:
        try:
            length = len(template.prompt(prompt.messages, prompt.tools))
        except Refusal as refusal:
            raise Refusal(f"{prompt.name}: {refusal}") from None
        if length + settings.max_tokens > longest:
            raise Refusal(
                f"{prompt.name}: {length} prompt tokens and max_tokens={settings.max_tokens} pass "
                f"{longest}, the lesser of max_length={settings.max_length} and the model's own "
                "limit; lower max_tokens, or raise max_length if the model allows"
            )
