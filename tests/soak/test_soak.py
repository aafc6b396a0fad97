import pytest
from soak.soak import soak


@pytest.mark.slow
def test_a_short_soak_ends_and_loses_no_step_and_leaves_no_process(glm, tmp_path):
    result = soak(tmp_path, glm, steps=10, stops=2, share=0.02)
    assert {stop["signal"] for stop in result["stops"]} == {"SIGINT", "SIGHUP"}
    assert (result["steps_lost"], result["processes_left"]) == (0, 0)
    assert result["retries"] > 0
