import numpy as np
import pytest
from scipy import stats

from nibble.report import measures
from nibble.report.logs import read_run


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([500] + [170] * 20 + [300], [(1, 21)]),
        ([500] + [170] * 19 + [300], []),
        ([170.01, 170.04] * 10, [(0, 20)]),
        ([170.0, 170.1] * 10, []),
        ([0.0, -0.0] * 10, [(0, 20)]),
        ([170] * 10 + [171] + [170] * 10, []),
        ([170] * 20 + [722] * 25, [(0, 20), (20, 45)]),
        ([3161] * 40, []),
    ],
)
def test_a_plateau_is_twenty_unsolved_steps_equal_to_four_digits(folder, rewards, expected):
    folder.rl("rl", rewards)
    assert [(p.start, p.stop) for p in measures.plateaus(read_run(folder.path / "rl"))] == expected


def test_a_solved_task_of_the_users_has_no_plateau(folder):
    folder.rl("rl", [1.0] * 30, clear_rate=None, state="solved")
    assert measures.plateaus(read_run(folder.path / "rl")) == []


def test_the_best_tenth_may_start_at_any_step():
    values = np.array([0, 8, 10, 0] + [1] * 14 + [2, 4], dtype=float)
    assert (measures.best_tenth(values), measures.last_tenth(values)) == (9, 3)


def test_the_interval_is_that_of_a_paired_t_test():
    first, second = np.array([3.0, 9, 4, 12, 7]), np.array([1.0, 2, 5, 3, 4])
    expected = stats.ttest_rel(first, second).confidence_interval(0.9)
    span = measures.interval(list(first - second))
    assert (span.low, span.high) == pytest.approx((expected.low, expected.high))


def test_the_fitted_change_is_that_of_a_least_squares_line():
    values = np.random.default_rng(0).normal(size=30)
    assert measures.fitted_change(values) == pytest.approx(np.polyfit(np.arange(30), values, 1)[0] * 29)
    assert measures.fitted_change(np.full(23, 0.1)) == 0


def test_a_mean_within_a_budget_weighs_each_step_by_its_rollouts(folder):
    folder.rl(
        "rl",
        [0] * 4,
        reward_by_prompt=[{"1-1": 100}, {"2-1": 9000}, {"1-1": 200}, {"1-1": 400}],
        rollouts_by_prompt=[{"1-1": 16}, {"1-1": 16}, {"1-1": 48}, {"1-1": 112}],
    )
    mean = measures.mean_reward_within(read_run(folder.path / "rl"), "1-1", 64)
    assert mean == (16 * 100 + 32 * 200 + 16 * 400) / 64
