import sys
from contextlib import ExitStack

import pytest

from nibble.errors import Refusal
from nibble.train.run.trackers import open_trackers, require_trackers
from nibble.train.tracker_settings import TrackerSettings

WANDB = TrackerSettings.parse({"trackers": "wandb"})


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    import wandb

    yield wandb
    wandb.teardown()


def test_a_callers_run_is_logged_to_and_left_open(wandb, tmp_path):
    with wandb.init(dir=tmp_path, name="mine", config={"lr": 5}) as mine:
        mine.log({"prepared": 1}, step=50)
        with ExitStack() as exits:
            [track] = open_trackers(tmp_path / "out", WANDB, 0, exits, counters := {})
            track(1, {"loss": 0.25})
        assert wandb.run is mine and (mine.name, mine.config["lr"], counters) == ("mine", 5, {})
        mine.log({"later": 2})
        assert [mine.summary[key] for key in ("loss", "nibble/step", "later")] == [0.25, 1, 2]


def test_a_resumed_run_goes_on_under_its_id_and_name(wandb, tmp_path):
    counters, opened = {}, []
    for step, settings in enumerate([WANDB.model_copy(update={"run_name": "first try"}), WANDB]):
        with ExitStack() as exits:
            open_trackers(tmp_path, settings, step, exits, counters)
            opened.append((wandb.run.id, wandb.run.name))
        assert wandb.run is None
    assert opened == [(counters["wandb"]["id"], "first try")] * 2


def test_a_tracker_that_fails_costs_a_warning_and_not_the_run(wandb, tmp_path, capsys):
    with ExitStack() as exits:
        [track] = open_trackers(tmp_path, WANDB, 0, exits, {})
    for step in (1, 2):
        track(step, {"loss": 1.0})
    assert capsys.readouterr().err.count("Warning: wandb did not take step") == 1


def test_a_missing_tracker_is_refused_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(Refusal, match=r"wandb is not installed; run: .*pip install .*wandb$"):
        require_trackers(WANDB)
