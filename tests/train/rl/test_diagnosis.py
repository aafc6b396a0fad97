from pathlib import Path

import numpy as np
import pytest
import torch

from nibble.report import measures
from nibble.report.logs import read_run
from nibble.train.rl.diagnosis import Detector, Fall

STUDY = Path(__file__).parents[3] / "results/reference/laptop/study"
CLIMB = range(500, 3100, 100)


def falls(rewards, max_step_kl=None):
    return list(filter(None, map(Fall(max_step_kl, Path("out/best")).observe, rewards)))


def test_a_run_that_wavers_between_two_kinds_of_uniformity_hears_of_each_once():
    detector = Detector()
    said = [detector.observe(state) for state in ["one-score"] * 5 + ["identical", "one-score"] * 3]
    assert [step for step, text in enumerate(said, 1) if text] == [5, 6]
    assert "frozen on one score" in said[4] and "identical" in said[5]


@pytest.mark.parametrize("state", ["identical", "one-score"])
@pytest.mark.parametrize(("bound", "advice"), [(None, "max_step_kl=1"), (1000, "a max_step_kl under 1000")])
def test_a_frozen_run_names_the_bound(state, bound, advice):
    *_, said = map(Detector(bound).observe, [state] * 5)
    assert advice in said


def test_a_run_that_falls_names_the_bound_and_its_own_folder():
    [message] = falls([*CLIMB, *[170] * 30])
    assert "from 2550" in message and "max_step_kl=1" in message and "out/best" in message
    assert "a max_step_kl under 4" in falls([*CLIMB, *[170] * 30], 4)[0]


def test_a_run_that_is_ruined_in_its_first_steps_has_fallen():
    [message] = falls([831, 880, 97, 97, *[40] * 26])
    assert "from 855.5" in message


def test_a_second_fall_is_named_only_after_a_recovery():
    assert len(falls([*CLIMB, *[170] * 30, *[3000] * 30, *[170] * 30])) == 2
    assert len(falls([*CLIMB, *[170] * 30, *[1500] * 30, *[170] * 30])) == 1


def test_a_run_that_holds_or_is_only_noisy_has_not_fallen():
    assert not falls([*CLIMB, *[2000] * 30])
    assert not falls((torch.rand(500, generator=torch.Generator().manual_seed(0)) < 0.1).float().tolist())
    random = np.random.default_rng(0)
    one_prompt_a_step = random.binomial(16, random.beta(0.5, 1, (100, 200))) / 16
    assert sum(bool(falls(rewards)) for rewards in one_prompt_a_step.tolist()) <= 3


def test_every_recorded_run_that_fell_would_have_said_so_and_no_guarded_one():
    runs = {folder: read_run(folder, "rl") for folder in STUDY.glob("*/seed*/rl")}
    spoke = {folder for folder, run in runs.items() if falls(run.reward.tolist())}
    fell = {folder for folder, run in runs.items() if measures.fell(run)}
    assert fell and fell <= spoke
    assert spoke.isdisjoint(STUDY.glob("guarded*/seed*/rl"))
