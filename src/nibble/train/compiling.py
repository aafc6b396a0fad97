"""Has a run's kernels compiled side by side, for every length that it may meet, while its weights load."""

from functools import partial

import torch

from nibble.data.template import Template
from nibble.model.language_model import LanguageModel
from nibble.model.rehearsal import lengths_within, rehearse_pass
from nibble.ops.score.truncation import WHOLE, Truncation
from nibble.sampling import Sampling
from nibble.sampling.engine.rehearsal import rehearse_sampling
from nibble.sampling.engine.routes import can_replay
from nibble.system.progress import activity
from nibble.train.budget import Plan
from nibble.train.settings import RlSettings, TrainSettings


def compile_ahead(
    settings: TrainSettings,
    template: Template,
    longest: int,
    samples: bool,
    plan: Plan | None,
    model: LanguageModel,
) -> list[str]:
    """With what ended a rehearsal early, which costs only time. RL may have the engine take its `samples`."""
    if not _can_rehearse(model):
        return []
    from nibble.nvfp4.kernels.ahead import compile_for

    rl = settings if isinstance(settings, RlSettings) else None
    cuts = Truncation(rl.top_k, rl.top_p, rl.min_p) if rl else WHOLE
    replays = bool(rl and (rl.engine if samples else rl.sglang).replay and can_replay(model))
    is_tight = bool(plan and any(plan.savings(settings.micro_batch_tokens)))
    rehearsals = [
        partial(rehearse_pass, model, tokens, bool(rl), cuts, replays, is_tight)
        for tokens in lengths_within(settings.micro_batch_tokens)
    ]
    if rl and samples:
        sampling = Sampling(
            1, frozenset(), rl.temperature, known_tokens=template.known_tokens, **cuts._asdict()
        )
        count = rl.groups * rl.group_size
        # After the longest pass, whose products are the first that a run waits for.
        rehearsals.insert(1, partial(rehearse_sampling, model, rl.engine, sampling, count, longest))
    with activity("finding the kernels to compile"):
        errors = compile_for(rehearsals)
    torch.cuda.empty_cache()
    return errors


def _can_rehearse(model: LanguageModel) -> bool:
    """Other ranks would wait for one that failed. Offloading fetches in the order of all the layers."""
    is_alone = model.ranks.size == 1 and not model.offload
    return (
        is_alone
        and model.ranks.device.type == "cuda"
        and model.backend == "triton"
        and model.kernels.is_fused
    )
