"""The rule that decides each published claim. docs/claims.md gives the same rules in words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from nibble.experiment.study.rig import Seeds, Study
from nibble.report import measures
from nibble.report.logs import LEVEL, Run
from nibble.report.measures import Interval, interval, number
from nibble.report.records import Memory

PUBLISHED_GB = {"two-layouts": 110.0, "one-layout": 56.0}
TOLERANCE = 0.1
HOLDS = 0.9
ZERO_GRADIENT = 1e-8
LIMITS_ARMS = ("nvfp4", "bf16", "prompts", "wide")


class Verdict(StrEnum):
    REPRODUCED = "reproduced"
    NOT_REPRODUCED = "not reproduced"
    INCONCLUSIVE = "inconclusive"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    measured: str | None
    detail: str
    seeds: list[int] = field(default_factory=list)


class NotPlanned(Exception):
    """Nothing was meant to decide the claim on this rig."""


class Incomplete(Exception):
    """Something that was meant to decide the claim is missing."""


def memory(record: Memory | None) -> Finding:
    if record is None:
        raise NotPlanned("Only one rank of GLM-5.2 at true size, measured on a GPU, decides this.")
    if record.device == "cpu" or not record.full_size:
        raise Incomplete("The record is not of one rank at true size on a GPU.")
    variants = {variant.name: variant for variant in record.variants if variant.name in PUBLISHED_GB}
    sizes = {name: size for name, v in variants.items() if (size := v.measured_weights_gb) is not None}
    errors = {name: (size - PUBLISHED_GB[name]) / PUBLISHED_GB[name] for name, size in sizes.items()}
    found = "; ".join(
        f"{name.replace('-', ' ')}: {size:.1f} GB{', emulated' if variants[name].emulated else ''}"
        for name, size in sizes.items()
    )
    close = all(abs(error) <= TOLERANCE for error in errors.values())
    if close and (absent := [name.replace("-", " ") for name in PUBLISHED_GB if name not in sizes]):
        measured = f" Measured, {found}." if found else ""
        raise Incomplete(f"There is no measurement of {' or '.join(absent)} on {record.device}.{measured}")
    against = " and ".join(f"{error:+.1%} against {PUBLISHED_GB[name]:.0f}" for name, error in errors.items())
    return Finding(_either(close), found, f"Resident weights of one rank on {record.device}: {against}.")


def collapse(study: Study) -> Finding:
    (runs,) = paired(study, "grpo-entropy")
    found = {seed: fall for seed, run in runs.items() if (fall := measures.find_collapse(run))}
    falls = "; ".join(
        f"seed {seed}: {number(runs[seed].reward[0])}, {number(fall.peak)}, {number(fall.level)}"
        for seed, fall in found.items()
    )
    stalled = sum(bool(measures.plateaus(run)) for run in runs.values())
    return Finding(
        _either(2 * len(found) > len(runs)),
        f"collapse in {len(found)} of {len(runs)} seeds",
        f"A plateau came in {stalled} of {len(runs)} seeds."
        + (f" First step, peak and plateau, {falls}." if found else ""),
        list(runs),
    )


def zero_advantage(study: Study) -> Finding:
    if not study.plan:
        raise NotPlanned("This rig has no study.")
    runs = [(seed, run) for arm in study.plan for seed, run in paired(study, arm)[0].items()]
    seeds = sorted({seed for seed, _ in runs})
    stretches = [(run, plateau) for _, run in runs for plateau in measures.plateaus(run)]
    if not stretches:
        return Finding(Verdict.INCONCLUSIVE, "no plateau", f"None came in {len(runs)} runs.", seeds)

    distinct = [_logged(run, "distinct_samples", plateau) for run, plateau in stretches]
    median = float(np.median(np.concatenate(distinct)))
    norms = np.concatenate([run.series("policy_grad_norm")[plateau] for run, plateau in stretches])
    norms = norms[np.isfinite(norms)]
    if median == 1 and not norms.size:
        raise Incomplete("No step on a plateau logs policy_grad_norm.")
    gradient = float(np.median(norms)) if norms.size else None
    identical = sum(np.median(counts) == 1 for counts in distinct)
    return Finding(
        _either(median == 1 and gradient is not None and gradient <= ZERO_GRADIENT),
        f"on plateaus, median distinct samples {number(median)}, median policy gradient norm "
        + ("not logged" if gradient is None else number(gradient)),
        f"Over {sum(map(len, distinct))} steps. Plateaus of identical samples: {identical}. "
        f"Plateaus of different samples with one score: {len(stretches) - identical}.",
        seeds,
    )


def entropy_freezes(study: Study) -> Finding:
    with_bonus, without = paired(study, "grpo-entropy", "grpo")
    changes = [
        measures.fitted_change(_logged(run, "entropy", plateau))
        for run in with_bonus.values()
        if (plateau := measures.longest_plateau(run))
    ]
    stalled_without = sum(bool(measures.plateaus(run)) for run in without.values())
    falling = sum(change < 0 for change in changes)
    measured = (
        f"a plateau in {len(changes)} of {len(without)} seeds with the bonus, {stalled_without} without"
    )
    detail = "No plateau came with the bonus."
    if changes:
        measured += f"; entropy falls along {falling} of {len(changes)}"
        detail = f"Change in token entropy along each: {', '.join(number(c, '+') for c in changes)} nats."
    verdict = _either(len(changes) > stalled_without and 2 * falling > len(changes))
    return Finding(
        verdict if changes or stalled_without else Verdict.INCONCLUSIVE, measured, detail, list(without)
    )


def dapo_holds(study: Study) -> Finding:
    dapo, grpo = paired(study, "dapo", "grpo-entropy")
    ends = {seed: (measures.last_tenth(r.reward), measures.best_tenth(r.reward)) for seed, r in dapo.items()}
    held = sum(last >= (best * HOLDS if best >= 0 else best * (2 - HOLDS)) for last, best in ends.values())
    lead = interval([last - measures.last_tenth(grpo[seed].reward) for seed, (last, _) in ends.items()])
    tenths = "; ".join(
        f"seed {seed}: {number(last)} of {number(best)}" for seed, (last, best) in ends.items()
    )
    return Finding(
        _above_zero(lead) if held == len(dapo) else Verdict.NOT_REPRODUCED,
        f"holds in {held} of {len(dapo)} seeds; last tenth {lead} against GRPO with the bonus",
        f"Last tenth of best tenth, {tenths}.",
        list(dapo),
    )


def precision_sft(study: Study) -> Finding:
    nvfp4, bf16 = paired(study, "nvfp4", "bf16", stage="sft")

    def final(run: Run) -> float:
        return float(_logged(run, "held_out_loss", slice(-1, None))[0])

    differences = [final(nvfp4[seed]) - final(bf16[seed]) for seed in bf16]
    for run in bf16.values():
        _logged(run, "held_out_loss_before", slice(1))
    return _alike("final held-out loss", differences, map(measures.held_out_gain, bf16.values()), list(bf16))


def precision_rl(study: Study) -> Finding:
    nvfp4, bf16 = paired(study, "nvfp4", "bf16")
    differences = [float(nvfp4[seed].reward.mean() - bf16[seed].reward.mean()) for seed in bf16]
    return _alike("mean reward", differences, map(measures.reward_gain, bf16.values()), list(bf16))


def limits(study: Study) -> Finding:
    budget, rises = rises_at_equal_rollouts(study)
    bf16 = rises["bf16"]
    prompts, width = (interval([rises[arm][s] - bf16[s] for s in bf16]) for arm in ("prompts", "wide"))
    verdicts = {_above_zero(prompts), _above_zero(width)}
    best = next(
        v for v in (Verdict.REPRODUCED, Verdict.INCONCLUSIVE, Verdict.NOT_REPRODUCED) if v in verdicts
    )
    means = {arm: number(float(np.mean(list(rise.values()))), "+") for arm, rise in rises.items()}
    helped = any(sum(rises[arm].values()) > 0 for arm in ("prompts", "wide"))
    caveat = (
        ""
        if helped
        else " Neither more prompts nor more width helped: the rule only compares them with bf16."
    )
    return Finding(
        best,
        f"rise beyond that from bf16: more prompts {prompts}, more width {width}",
        f"Over the first {budget:.0f} rollouts on {LEVEL}, mean reward against NVFP4 with one prompt: "
        f"bf16 {means['bf16']}, more prompts {means['prompts']}, more width {means['wide']}.{caveat}",
        list(bf16),
    )


def rises_at_equal_rollouts(study: Study) -> tuple[float, dict[str, dict[int, float]]]:
    """The rollouts on 1-1 that every run reached, and each arm's rise over `nvfp4` in them, by seed."""
    arms = dict(zip(LIMITS_ARMS, paired(study, *LIMITS_ARMS), strict=True))
    budget = min(
        float(measures.prompt_curve(run, LEVEL)[0].max(initial=0))
        for runs in arms.values()
        for run in runs.values()
    )
    if not budget:
        raise Incomplete(f"A run logs no rollouts on {LEVEL}.")
    means = {
        arm: {seed: measures.mean_reward_within(run, LEVEL, budget) for seed, run in runs.items()}
        for arm, runs in arms.items()
    }
    baseline = means.pop("nvfp4")
    return budget, {arm: {s: mean[s] - baseline[s] for s in baseline} for arm, mean in means.items()}


def paired(study: Study, *arms: str, stage: str = "rl") -> list[Seeds]:
    """Each arm's runs on the seeds planned for all of them. A lost seed stops the rule: none is dropped."""
    if not study.plan:
        raise NotPlanned("This rig has no study.")
    if absent := [arm for arm in arms if arm not in study.plan]:
        raise NotPlanned(f"The study does not plan {', '.join(absent)}.")
    seeds = sorted(set.intersection(*(set(study.plan[arm]) for arm in arms)))
    if not seeds:
        raise Incomplete(f"No seed is planned for all of {', '.join(arms)}.")
    lost = [f"{arm}/seed{s}/{stage}" for arm in arms for s in seeds if s not in study.runs(arm, stage)]
    if lost:
        raise Incomplete(f"Missing or cut off: {', '.join(lost)}.")
    return [{seed: study.runs(arm, stage)[seed] for seed in seeds} for arm in arms]


def _logged(run: Run, key: str, steps: slice) -> np.ndarray:
    values = run.series(key)[steps]
    if not np.isfinite(values).all():
        raise Incomplete(f"A log lacks {key} at a step that the rule reads.")
    return values


def _either(holds: bool) -> Verdict:
    return Verdict.REPRODUCED if holds else Verdict.NOT_REPRODUCED


def _above_zero(span: Interval) -> Verdict:
    return Verdict.INCONCLUSIVE if span.low <= 0 < span.high else _either(span.low > 0)


def _alike(quantity: str, differences: Sequence[float], gains: Iterable[float], seeds: list[int]) -> Finding:
    span, gain = interval(differences), float(np.mean(list(gains)))
    margin = TOLERANCE * abs(gain)
    inside = -margin <= span.low and span.high <= margin
    outside = span.low > margin or span.high < -margin
    return Finding(
        _either(inside) if inside or outside else Verdict.INCONCLUSIVE,
        f"{quantity}, NVFP4 less bf16: {span}; allowed ±{number(margin)}",
        f"The gain of bf16 is {number(gain)}{': training made this figure worse' if gain < 0 else ''}. "
        f"Differences by seed: {', '.join(number(difference, '+') for difference in differences)}.",
        seeds,
    )
