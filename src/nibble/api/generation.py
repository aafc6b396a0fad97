"""`generate`: it loads a model under the template that its adapter was trained with, and answers."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nibble.data.settings import TemplateSettings
from nibble.sampling.generation import GenerateSettings, Sample, sample
from nibble.system.model_places import require_adapter, require_model
from nibble.system.progress import notice

if TYPE_CHECKING:
    from nibble.data.template import Template


def answer(
    base: str, adapter: Path | None, conversations: list[list[Mapping[str, Any]]], asked: GenerateSettings
) -> list[list[Sample]]:
    if adapter:
        require_adapter(adapter)
    require_model(base)
    from nibble.checkpoint import locate
    from nibble.model.load import load_model
    from nibble.sampling.engine.sampler import EmbeddedSampler

    if not asked.temperature and (asked.top_k or asked.top_p < 1 or asked.min_p or asked.samples > 1):
        notice("Warning: temperature 0 is greedy, so samples are alike and top_k and top_p do nothing.")
    template = open_template(locate(base), adapter, asked)
    prompts = [template.prompt(messages) for messages in conversations]
    sampler = EmbeddedSampler(load_model(base, adapter, asked.model), settings=asked.engine)
    return sample(sampler, template, prompts, asked)


def open_template(
    folder: Path, adapter: Path | None, settings: TemplateSettings, as_in_training: bool = False
) -> "Template":
    """As the adapter was trained, apart from the settings that were given.

    With no adapter of nibble's, the options are the template's own, or those that a run would train with.
    """
    from nibble.checkpoint.adapter import trained_template
    from nibble.data.template import Template, read_template

    untrained: dict[str, Any] = {"options": dict(settings.template_options) if as_in_training else {}}
    arguments, given = (adapter and trained_template(adapter)) or untrained, settings.model_fields_set
    if "template_options" in given:
        arguments["options"] |= settings.template_options
    if "chat_template" in given:
        arguments["source"] = settings.chat_template and read_template(settings.chat_template)
    if "allow_control_tokens" in given:
        arguments["allow_control_tokens"] = settings.allow_control_tokens
    return Template(folder, **arguments)
