"""Where a run's rows come from, how many passes it makes over them, and at what rate."""

import json

import datasets
import pytest
import torch
from adapter_files import weights_file
from transformers import get_cosine_schedule_with_warmup

import nibble as api
from nibble.errors import Refusal
from nibble.train.settings import SftSettings

ROWS = [{"prompt": f"q{n}", "completion": "yes no" if n % 2 else "no", "length": n} for n in range(6)]
OTHERS = [{"prompt": f"other {n}", "completion": "yes", "length": 100} for n in range(3)]
SFT = {"batch_size": 4, "lora": {"rank": 2}}
RL = {"groups": 2, "group_size": 2, "max_tokens": 3, "dynamic_sampling": False, "lora": {"rank": 2}}
REWARD = (
    "def score(completions, length, **_):\n    return [len(c) + n for c, n in zip(completions, length)]\n"
)


def saved(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def weights(adapter):
    return weights_file(adapter).read_bytes()


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    return f"{tmp_path / 'reward.py'}:score"


def test_a_list_and_a_data_set_train_the_adapter_of_the_file(glm, tmp_path, reward):
    forms = [saved(tmp_path / "rows.jsonl", ROWS), ROWS, datasets.Dataset.from_list(ROWS)]
    assert (
        len({weights(api.sft(glm, data, tmp_path / f"s{n}", steps=2, **SFT)) for n, data in enumerate(forms)})
        == 1
    )
    quick = RL | {"steps": 1, "evaluation_samples": 0}
    assert (
        len({weights(api.rl(glm, reward, data, tmp_path / f"r{n}", **quick)) for n, data in enumerate(forms)})
        == 1
    )


def test_eval_data_is_evaluated_whole_and_changes_no_weight(glm, nibble, tmp_path, log_of):
    alone = api.sft(glm, ROWS, tmp_path / "alone", steps=2, held_out=0, **SFT)
    api.sft(glm, OTHERS, tmp_path / "others", steps=1, batch_size=3)
    files = "--data", saved(tmp_path / "a.jsonl", ROWS), "--eval-data", saved(tmp_path / "b.jsonl", OTHERS)
    nibble(
        "sft",
        "--model",
        glm,
        *files,
        "--out",
        tmp_path / "out",
        "--steps=2",
        "--set=batch_size=4",
        "--set=lora.rank=2",
    )
    assert weights(tmp_path / "out/adapter") == weights(alone)
    before = log_of(tmp_path / "out")[0]["held_out_loss_before"]
    assert before == pytest.approx(log_of(tmp_path / "others")[0]["loss"], rel=1e-5)
    for changed in ({"data": ROWS}, {"data": ROWS + OTHERS[:1], "eval_data": OTHERS[1:]}):
        with pytest.raises(Refusal, match="holds another run: the data's content"):
            api.sft(glm, out=tmp_path / "out", steps=3, **changed, **SFT)


def test_rl_evaluates_on_eval_data_and_passes_over_the_rest(glm, nibble, tmp_path, reward, log_of):
    (config := tmp_path / "config.yaml").write_text(json.dumps(RL | {"epochs": 1}))
    files = "--data", saved(tmp_path / "a.jsonl", ROWS), "--eval-data", saved(tmp_path / "b.jsonl", OTHERS)
    nibble("rl", "--model", glm, "--task", reward, *files, "--out", tmp_path / "out", "--config", config)
    after = json.loads((tmp_path / "out/evaluation.json").read_text())["after"]
    assert (after["samples"], after["held_out"]) == (3, True)
    assert after["reward_mean"] >= 100
    last = log_of(tmp_path / "out")[-1]
    assert last["rollouts_by_prompt"] == {f"{files[1]}, line {n}": 2 for n in range(1, 7)}
    assert last["tokens"] == last["completion_tokens"] * 4


def test_rows_in_both_sets_get_a_warning(glm, tmp_path, capsys):
    api.sft(glm, ROWS, tmp_path / "out", eval_data=OTHERS + ROWS[:1], steps=1, **SFT)
    assert "1 of the 4 rows of eval_data are also trained on" in capsys.readouterr().err


def test_more_epochs_resume_a_run(glm, tmp_path, log_of):
    api.sft(glm, ROWS, tmp_path / "out", epochs=1, **SFT)
    assert len(log_of(tmp_path / "out")) == 2
    resumed = api.sft(glm, ROWS, tmp_path / "out", epochs=2, **SFT)
    assert weights(resumed) == weights(api.sft(glm, ROWS, tmp_path / "steps", steps=3, **SFT))


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({}, 100),
        ({"epochs": 9}, 129),
        ({"epochs": 0.07}, 1),
        ({"epochs": 9, "steps": 5}, 5),
        ({"epochs": 1, "steps": 50}, 15),
    ],
)
def test_epochs_over_100_rows_in_sevens_become_steps(given, steps):
    assert SftSettings.parse(given).lasting(100, 7).steps == steps


@pytest.mark.parametrize("warmup", [0, 3])
def test_after_the_warm_up_the_cosine_is_transformers(warmup):
    settings = SftSettings(steps=12, lr=0.5, decay="cosine", warmup_steps=warmup)
    schedule = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), warmup, 12)
    theirs = [0.5 * schedule.lr_lambdas[0](done) for done in range(warmup, 12)]
    ours = [settings.rate(step) for step in range(1, 13)]
    assert ours == pytest.approx([0.5 / 3, 1 / 3, 0.5][:warmup] + theirs)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (
            lambda out: api.sft("base", ROWS, out, eval_data=OTHERS, held_out=0.1),
            "both eval_data and held_out",
        ),
        (lambda out: api.sft("base", ROWS, out, eval_data="missing.jsonl"), "no data file missing.jsonl"),
        (lambda out: api.sft("base", ROWS, out, eval_data=[{"a": 1}]), "eval_data, row 1"),
        (lambda out: api.rl("base", "mario", None, out, eval_data=OTHERS), "this run has no --data"),
        (lambda out: api.rl("base", "mario", None, out, epochs=2), "set steps instead"),
    ],
)
def test_what_cannot_be_meant_is_refused_before_the_model_is_read(tmp_path, start, cause):
    with pytest.raises(Refusal, match=cause):
        start(tmp_path / "out")
