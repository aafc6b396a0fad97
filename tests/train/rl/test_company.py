import json

import numpy as np

import nibble

SETTINGS = {"steps": 1, "groups": 1, "group_size": 4, "max_tokens": 2, "held_out": 0.5}
ROWS = [{"prompt": f"q{number}"} for number in range(16)]


def test_a_reward_that_is_always_zero_alone_is_evaluated_in_groups(glm, tmp_path):
    def standardized(completion_ids, **_):
        sums = np.array([sum(ids) for ids in completion_ids])
        return (sums - sums.mean()) / (sums.std() + 1e-6)

    nibble.rl(glm, standardized, ROWS, tmp_path, **SETTINGS)
    before = json.loads((tmp_path / "evaluation.json").read_text())["before"]
    assert before["samples"] == 8 and before["reward_std"] > 0.1


def test_a_reward_that_nothing_earns_costs_two_groups_an_evaluation(glm, tmp_path):
    sizes = []

    def never(completions, **_):
        sizes.append(len(completions))
        return [0] * len(completions)

    nibble.rl(glm, never, ROWS, tmp_path, dynamic_sampling=False, **SETTINGS)
    assert sizes.count(4) == 2 + 1 + 2
