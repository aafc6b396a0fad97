"""Each rule, on made-up logs whose verdict can be worked out on paper."""

import pytest

from nibble.experiment.study.claims import judge
from nibble.experiment.study.rig import RigFolder

YES, NO, UNSURE, NOT_RUN = "reproduced", "not reproduced", "inconclusive", "not run"

CLIMB = [500 + 50 * step for step in range(40)]
WIN = CLIMB[:10] + [3161] * 30
STUCK_FROM_THE_START = [500] * 40


def falls_to(level):
    """Rises from 500 to 1000, then stays at `level` for 30 steps."""
    return [*CLIMB[:9], 1000, *[level] * 30]


def shifted(rewards, shifts):
    return [[reward + shift for reward in rewards] for shift in shifts]


FALL = falls_to(170)


def claim(folder, name):
    return next(claim for claim in judge(RigFolder(folder.path)) if claim.id == name)


@pytest.mark.parametrize(
    ("two", "one", "verdict"),
    [(120.9, 50.5, YES), (121.1, 56, NO), (110, 50.3, NO), (None, 70, NO), (None, 56, NOT_RUN)],
)
def test_memory_needs_both_measured_sizes_within_a_tenth(folder, two, one, verdict):
    folder.memory(two, one)
    assert claim(folder, "memory").verdict == verdict


@pytest.mark.parametrize("change", [{"device": "cpu"}, {"full_size": False}, {"name": "memory.json"}])
def test_memory_is_decided_only_by_the_full_size_record_from_a_gpu(folder, change):
    folder.memory(110, 56, **change)
    assert claim(folder, "memory").verdict == NOT_RUN


def test_memory_says_which_size_is_emulated(folder):
    folder.memory(111, 57)
    assert claim(folder, "memory").measured == "two layouts: 111.0 GB, emulated; one layout: 57.0 GB"


@pytest.mark.parametrize(
    ("curves", "verdict"),
    [
        pytest.param([FALL, FALL, FALL, WIN, WIN], YES, id="most seeds"),
        pytest.param([FALL, FALL, WIN, WIN], NO, id="half the seeds"),
        pytest.param([falls_to(800)] * 3, YES, id="20% under the peak"),
        pytest.param([falls_to(801)] * 3, NO, id="less than 20% under"),
        pytest.param([[500, 400] + [170] * 38] * 3, NO, id="never rose"),
        pytest.param([[500] * 25 + CLIMB[1:16]] * 3, NO, id="peak after the plateau"),
        pytest.param([CLIMB[:10] + [170, 180] * 15] * 3, NO, id="falls but keeps moving"),
        pytest.param([WIN] * 3, NO, id="solved"),
    ],
)
def test_collapse_needs_a_rise_then_a_low_plateau_in_most_seeds(folder, curves, verdict):
    folder.arm("grpo-entropy", curves)
    assert claim(folder, "collapse").verdict == verdict


@pytest.mark.parametrize(
    ("curve", "distinct", "gradient", "verdict"),
    [
        (FALL, 1, 0.0, YES),
        (FALL, [1, 1, 1, 2] * 10, 0.0, YES),
        (FALL, 15, 0.0, NO),
        (FALL, 15, None, NO),
        (FALL, 1, 0.001, NO),
        (WIN, 1, 0.0, UNSURE),
        (FALL, 1, None, NOT_RUN),
        (FALL, None, 0.0, NOT_RUN),
    ],
)
def test_zero_advantage_needs_one_sample_and_no_gradient(folder, curve, distinct, gradient, verdict):
    # Steps off a plateau outnumber those on one, and must not count. Nor must another arm's plateaus.
    folder.arm("grpo-entropy", [CLIMB] * 3)
    folder.rl("study/grpo-entropy/seed0/rl", curve, distinct_samples=distinct, policy_grad_norm=gradient)
    folder.arm("dapo", [FALL] * 3, distinct_samples=1, policy_grad_norm=0.0)
    found = claim(folder, "zero-advantage")
    assert found.verdict == verdict
    assert verdict == NOT_RUN or "dapo: median distinct samples 1 and policy gradient norm 0" in found.detail


FALLING = [1 - step / 50 for step in range(40)]
FALLING_ONLY_BEFORE_THE_PLATEAU = [5.0] * 10 + [step / 100 for step in range(30)]


@pytest.mark.parametrize(
    ("with_bonus", "without", "entropy", "verdict"),
    [
        ([FALL, STUCK_FROM_THE_START, WIN], [FALL, WIN, WIN], FALLING, YES),
        ([FALL, FALL, WIN], [FALL, WIN, WIN], FALLING_ONLY_BEFORE_THE_PLATEAU, NO),
        ([FALL, FALL, WIN], [FALL, WIN, WIN], 0.1, NO),
        ([FALL, FALL, WIN], [WIN, FALL, FALL], FALLING, NO),
        ([WIN] * 3, [FALL, WIN, WIN], FALLING, NO),
        ([WIN] * 3, [CLIMB] * 3, FALLING, UNSURE),
    ],
)
def test_entropy_freezes_needs_more_plateaus_and_falling_entropy(
    folder, with_bonus, without, entropy, verdict
):
    folder.arm("grpo-entropy", with_bonus, entropy=entropy)
    folder.arm("grpo", without)
    assert claim(folder, "entropy-freezes").verdict == verdict


@pytest.mark.parametrize(
    ("dapo", "grpo", "verdict"),
    [
        pytest.param([WIN] * 3, [FALL, FALL, falls_to(300)], YES, id="holds and leads"),
        pytest.param([WIN, WIN, [2000] * 36 + [1800] * 4], [FALL] * 3, YES, id="keeps 90%"),
        pytest.param([WIN, WIN, [2000] * 36 + [1799] * 4], [FALL] * 3, NO, id="one seed slips"),
        pytest.param([CLIMB] * 3, [WIN] * 3, NO, id="holds but trails"),
        pytest.param([WIN] * 3, [WIN] * 3, NO, id="level in every seed"),
        pytest.param([WIN] * 3, [FALL, WIN, WIN], UNSURE, id="the interval spans zero"),
        pytest.param([WIN], [FALL], UNSURE, id="one seed"),
        pytest.param([[-10] * 36 + [-10.5] * 4] * 2, [[-50] * 40] * 2, YES, id="negative rewards"),
    ],
)
def test_dapo_must_hold_in_every_seed_and_end_above_grpo(folder, dapo, grpo, verdict):
    folder.arm("dapo", dapo)
    folder.arm("grpo-entropy", grpo)
    assert claim(folder, "dapo-holds").verdict == verdict


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([0.18, 0.19, 0.185], YES),
        ([0.21, 0.22, 0.215], NO),
        ([-0.21, -0.22, -0.215], NO),
        ([-0.2, 0.0, 0.2], UNSURE),
        ([0.0], UNSURE),
    ],
)
def test_precision_sft_allows_a_tenth_of_the_gain_in_held_out_loss(folder, differences, verdict):
    finals = [1.0, 0.5, 1.5][: len(differences)]  # From 3, a mean gain of 2. Only pairing narrows these.
    folder.sft_arm("bf16", finals)
    folder.sft_arm("nvfp4", [final + more for final, more in zip(finals, differences, strict=True)])
    assert claim(folder, "precision-sft").verdict == verdict


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [([-186, -185, -184], YES), ([-191, -190, -189], NO), ([189, 190, 191], NO), ([-200, 0, 200], UNSURE)],
)
def test_precision_rl_allows_a_tenth_of_the_gain_in_reward(folder, differences, verdict):
    folder.arm("bf16", [CLIMB] * 3)  # From 500 to a last tenth of 2375, which allows 187.5.
    folder.arm("nvfp4", shifted(CLIMB, differences))
    assert claim(folder, "precision-rl").verdict == verdict


def test_precision_rl_compares_the_whole_run_and_not_its_end(folder):
    folder.arm("bf16", [WIN] * 3)
    folder.arm("nvfp4", [CLIMB[:30] + [3161] * 10] * 3)
    assert claim(folder, "precision-rl").verdict == NO


@pytest.mark.parametrize(
    ("prompts", "wide", "verdict"),
    [
        ([300, 310, 320], [0, 0, 0], YES),
        ([-300, 100, 500], [300, 310, 320], YES),
        ([50, 51, 52], [0, 1, 2], NO),
        ([-300, 100, 500], [0, 1, 2], UNSURE),
    ],
)
def test_limits_needs_prompts_or_width_to_add_more_than_bf16(folder, prompts, wide, verdict):
    folder.arm("nvfp4", [CLIMB] * 5)
    folder.arm("bf16", shifted(CLIMB, [100] * 5))
    folder.arm("prompts", shifted(CLIMB, prompts))
    folder.arm("wide", shifted(CLIMB, wide))
    found = claim(folder, "limits")
    assert (found.verdict, found.seeds) == (verdict, [0, 1, 2])


def test_limits_does_not_pass_merely_because_bf16_did_worse(folder):
    for arm, shift in {"nvfp4": 0, "bf16": -90, "prompts": -50, "wide": -20}.items():
        folder.arm(arm, shifted(CLIMB, [shift] * 3))
    assert claim(folder, "limits").verdict == NO


def test_sft_that_gains_nothing_shows_no_likeness(folder):
    for arm in ("bf16", "nvfp4"):
        folder.sft_arm(arm, [2.8, 3.1, 2.9])
    assert claim(folder, "precision-sft").verdict == UNSURE


def test_limits_gives_no_credit_for_more_rollouts_or_for_other_levels(folder):
    for arm in ("nvfp4", "bf16"):
        folder.arm(arm, [CLIMB] * 3)
    folder.arm("wide", shifted(CLIMB, [200] * 3), drawn=64)
    folder.arm("prompts", shifted(CLIMB, [500] * 3), reward_by_prompt=[{"1-1": x - 1} for x in CLIMB])
    assert claim(folder, "limits").verdict == NO


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda log: log.unlink(), "is missing"),
        (lambda log: log.with_name("run.json").write_text("{"), "run.json cannot be read"),
        (lambda log: log.write_text(""), "ends after 0 of 40"),
        (lambda log: log.write_text("".join(log.read_text().splitlines(True)[:39])), "after 39 of 40"),
        (lambda log: log.write_text(log.read_text()[:-20]), "line 40 is torn"),
        (lambda log: log.write_text(log.read_text() * 2), "line 41 is not step 41"),
        (lambda log: log.write_text(log.read_text().replace(": 1000,", ": NaN,")), "no finite reward_mean"),
    ],
)
def test_one_damaged_log_stops_the_claims_that_need_it_and_no_others(folder, damage, cause):
    folder.arm("grpo-entropy", [FALL] * 5)
    folder.arm("dapo", [FALL] * 5)
    damage(folder.path / "study/dapo/seed3/rl/metrics.jsonl")
    rig = RigFolder(folder.path)
    claims = {claim.id: claim for claim in judge(rig)}
    assert (claims["dapo-holds"].verdict, claims["dapo-holds"].measured) == (NOT_RUN, None)
    assert claims["zero-advantage"].verdict != NOT_RUN
    assert claims["collapse"].verdict == YES
    assert "dapo/seed3" in rig.warnings[0] and cause in rig.warnings[0]


def test_a_run_that_the_plan_does_not_name_has_no_say(folder):
    folder.arm("grpo-entropy", [WIN, FALL, FALL])
    folder.expect("grpo-entropy", 1)
    assert claim(folder, "collapse").verdict == NO


def test_without_a_study_no_claim_is_run_and_nothing_warns(folder):
    folder.rl("rl", FALL)
    rig = RigFolder(folder.path)
    assert [claim.verdict for claim in judge(rig)] == [NOT_RUN] * 8
    assert rig.warnings == []


@pytest.mark.parametrize(
    ("second", "verdicts"),
    [([1.0, 1.01], [YES, YES]), ([0.5, 1.5], [UNSURE, UNSURE]), ([2.0, 2.01], [NO, NO])],
)
def test_a_precision_claim_is_as_weak_as_the_weakest_of_its_pairs(folder, second, verdicts):
    for arm, finals in {"m-bf16": [1.0, 1.0], "m-calibrated": [1.0, 1.01], "m-nearest": second}.items():
        folder.sft_arm(arm, finals)
    pairs = [{"stage": "sft", "packed": arm, "plain": "m-bf16"} for arm in ("m-calibrated", "m-nearest")]
    folder.json("study/plan.json", {"arms": folder.plan, "pairs": pairs})
    found = claim(folder, "precision-sft")
    assert [found.verdict, found.cases[1].verdict] == verdicts
    assert (found.cases[0].name, found.cases[0].verdict) == ("m-calibrated", YES)
    assert claim(folder, "precision-rl").verdict == NOT_RUN
    assert RigFolder(folder.path).warnings == []
