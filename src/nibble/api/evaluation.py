"""`nibble eval`: a base, loaded once, and each of its adapters in the same trial."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from nibble.api.adapter_slot import AdapterSlot
from nibble.api.eval_settings import EvalSettings
from nibble.api.generation import open_template
from nibble.api.trained_rows import say_if_trained_on
from nibble.api.trials import Trial
from nibble.checkpoint import locate
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.data.lengths import Limit
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.report.comparison import Measured, Metrics, beside_base, judged_alike
from nibble.system.progress import common_notice


def compare(
    base: str,
    adapters: Sequence[Path],
    settings: EvalSettings,
    open_trial: Callable[[Template, Limit], Trial],
) -> list[Metrics]:
    """An adapter is asked through the template that it was trained with, and so is the base beside it."""
    if settings.unread:
        common_notice(
            f"These settings are for training, and have no effect here: {', '.join(settings.unread)}."
        )
    folder, trials, forms = locate(base, weights=False), dict[str, Trial](), dict[Path | None, str]()
    limit = Limit(settings, read_architecture(read_json(folder / CONFIG)).max_positions)
    asked: Sequence[Path | None] = adapters
    for adapter in asked or [None]:
        template = open_template(folder, adapter, settings, as_in_training=True)
        forms[adapter] = form = json.dumps(template.arguments, sort_keys=True)
        trials[form] = trials.get(form) or open_trial(template, limit)
    if not (common := set.intersection(*(set(trial.places) for trial in trials.values()))):
        raise Refusal(f"no row to evaluate is within {limit.name}")
    for trial in trials.values():
        trial.places = [place for place in trial.places if place in common]
    seen = {
        one: say_if_trained_on(one, trials[forms[one]].rows, trials[forms[one]].places) for one in adapters
    }
    slot = AdapterSlot(base, adapters, settings.model, settings.lora)

    def measure(adapter: Path | None, form: str) -> Measured:
        slot.insert(adapter)
        return trials[form].measure(slot.model, str(adapter or "base"))

    turns = [*((None, form) for form in trials), *((adapter, forms[adapter]) for adapter in adapters)]
    everyone = judged_alike([measure(*turn) for turn in turns])
    bases, measured = dict(zip(trials, everyone, strict=False)), everyone[len(trials) :]
    if not adapters:
        return [{"model": base, "adapter": None, **bases[forms[None]].metrics()}]
    return [
        {
            "model": base,
            "adapter": str(adapter),
            "trained_on": seen[adapter],
            **beside_base(one, bases[forms[adapter]], measured[0]),
        }
        for adapter, one in zip(adapters, measured, strict=True)
    ]
