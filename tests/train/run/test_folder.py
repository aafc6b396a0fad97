import errno
import fcntl
import json
import os
import re
import shutil
import signal
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from adapter_files import weights

import nibble as api
from nibble.data import read_chats
from nibble.errors import Refusal
from nibble.train.run import saving, state
from nibble.train.run.job import Job
from nibble.train.settings import SftSettings
from nibble.train.sft import loop as sft

SETTINGS = {"lr": 1e-2, "batch_size": 4, "held_out": 0, "lora": {"rank": 4}, "save_seconds": 0, "steps": 5}


@pytest.fixture
def train(packed_glm, chats, tmp_path):
    return lambda name="out", **changes: (
        api.sft(packed_glm, chats, tmp_path / name, **SETTINGS | changes).parent
    )


@pytest.fixture
def outcome(log_of):
    return lambda folder: (log_of(folder), weights(folder / "adapter"))


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action(model)` as each of those steps begins, once."""

    def arrange(steps, action):
        real, left = sft.sft_step, set(steps)

        def step_with_action(step, trainer, *others):
            if step in left:
                left.remove(step)
                action(trainer.model)
            return real(step, trainer, *others)

        monkeypatch.setattr(sft, "sft_step", step_with_action)

    return arrange


def send(number):
    return lambda _: os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_the_rerun_ends_as_a_run_left_alone(train, outcome, at_step, tmp_path, number):
    at_step([3], send(number))
    with pytest.raises(SystemExit) as stop:
        train(save_seconds=1000)
    assert stop.value.code == 128 + number
    assert [state.name for state in (tmp_path / "out/state").iterdir()] == ["step-00000003"]
    assert outcome(train()) == outcome(train("alone"))


def test_rl_resumes_exactly_with_its_counters_reference_and_best_adapter(packed_glm, outcome, tmp_path):
    def reward(completion_ids, **_):
        return [float(tokens[0] < 30) for tokens in completion_ids]

    (data := tmp_path / "prompts.csv").write_text("prompt,n\na,1\nb,2\nc,3\n")
    settings = {"max_tokens": 2, "group_size": 4, "kl_coefficient": 0.1, "lr": 1e-2, "lora": {"rank": 4}}
    for name, steps in (("out", 3), ("out", 7), ("alone", 7)):
        api.rl(packed_glm, reward, data, tmp_path / name, steps=steps, evaluation_samples=4, **settings)
    assert outcome(tmp_path / "out") == outcome(tmp_path / "alone")
    assert weights(tmp_path / "out/best") == weights(tmp_path / "alone/best")
    assert len({(tmp_path / name / "evaluation.json").read_bytes() for name in ("out", "alone")}) == 1


@pytest.mark.parametrize("file", ["layer-1.safetensors", "state.json", "metrics.jsonl"])
def test_a_damaged_state_falls_back_to_the_one_before(train, outcome, capsys, file):
    damaged = train(steps=3) / "state/step-00000003" / file
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    assert outcome(train()) == outcome(train("alone"))
    assert "step-00000003 is damaged" in (printed := capsys.readouterr().err)
    assert "Resuming after step 2" in printed


def fill_the_disk(patch, times=10**6):
    """So many writes of a state stop halfway."""
    real, left = state.write_file, [times]

    def write_half(file, tensors):
        real(file, tensors)
        if left[0]:
            left[0] -= 1
            os.truncate(file, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(state, "write_file", write_half)


def test_a_full_disk_during_a_save_loses_no_earlier_state(train, outcome, monkeypatch):
    out = train(steps=2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*step-00000005"):
        fill_the_disk(patch)
        train()
    assert sorted(state.name for state in (out / "state").iterdir()) == ["step-00000001", "step-00000002"]
    assert outcome(train()) == outcome(train("alone"))


def test_a_failed_save_is_named_and_the_run_goes_on_to_try_again(train, outcome, monkeypatch, capsys):
    out = train(steps=1)
    fill_the_disk(monkeypatch, times=2)
    assert outcome(train()) == outcome(train("alone"))
    warnings = re.findall(
        r"No space left on device: '(.*)'. The state of step 1 stands", capsys.readouterr().err
    )
    assert warnings == [str(out / f"state/step-0000000{step}") for step in (2, 3)]
    assert sorted(state.name for state in (out / "state").iterdir()) == ["step-00000004", "step-00000005"]


def test_training_goes_on_while_a_save_is_written(train, outcome, at_step, monkeypatch):
    real, later_step_began = state.write_file, threading.Event()
    at_step([4], lambda _: later_step_began.set())

    def slow(file, tensors):
        assert later_step_began.wait(60)
        real(file, tensors)

    monkeypatch.setattr(state, "write_file", slow)
    out = train(save_seconds=1e-9)
    assert not (out / "state/step-00000002").exists()
    assert outcome(out) == outcome(train("alone"))


def test_a_host_with_no_room_for_a_copy_saves_a_layer_at_a_time(train, outcome, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "host_bytes", lambda: 0)
        train(steps=3)
    assert outcome(train()) == outcome(train("alone"))


def test_too_little_disk_is_refused_before_a_weight_is_read(train, monkeypatch, tmp_path):
    size = sum(file.stat().st_size for file in train("measured", held_out=0.2).rglob("*.safetensors"))
    monkeypatch.setattr("nibble.train.opening.load_model", None)
    for free, more in ((size, {}), (1.2 * size, {"keep_every": 1, "steps": 50})):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=0.9 * free))
        with pytest.raises(Refusal, match=r"saves of this run take .* GB, and the disk of .* has room for"):
            train(**more)
    assert not (tmp_path / "out").exists()


def test_every_nth_adapter_is_kept_and_loads(train, packed_glm):
    out = train(keep_every=2)
    assert sorted(kept.name for kept in (out / "adapters").iterdir()) == ["step-2", "step-4"]
    assert weights(out / "adapters/step-4") == weights(train("four", steps=4) / "adapter")
    assert api.generate(packed_glm, ["q1"], adapter=out / "adapters/step-2", max_tokens=1)


def test_sft_keeps_the_adapter_with_the_least_held_out_loss_and_resumes_with_it(train, log_of, chats):
    rows = [{"prompt": "q1", "completion": "no"}]  # Training teaches another answer.
    settings = {"eval_data": rows, "evaluate_every": 1, "lr": 0.03}
    train(steps=3, **settings)
    out = train(steps=6, **settings)
    losses = [line["held_out_loss"] for line in log_of(out)]
    assert (best := losses.index(min(losses)) + 1) < 6
    assert weights(out / "best") == weights(train("short", steps=best, **settings) / "adapter")


def test_a_second_ctrl_c_abandons_the_step_and_saves_the_finished_ones(train, outcome, at_step, capsys):
    at_step([3], lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train(save_seconds=1000)
    assert "Saved step 2." in capsys.readouterr().err
    assert outcome(train()) == outcome(train("alone"))


def test_under_nohup_a_hang_up_does_not_stop_the_run(train, at_step, log_of):
    at_step([2], send(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(log_of(train())) == 5
    finally:
        signal.signal(signal.SIGHUP, before)


def test_fresh_sets_the_earlier_run_aside_and_its_advice_is_safe(train, outcome, at_step, capsys):
    earlier = outcome(out := train(steps=2, keep_every=2))
    (out / "adapter/notes.txt").write_text("mine")
    at_step([3], send(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(fresh=True, seed=1)
    assert "Saved step 3. The same command without --fresh resumes" in capsys.readouterr().err
    assert outcome(out / "earlier-1") == earlier and (out / "earlier-1/adapters/step-2").is_dir()
    assert (out / "adapter/notes.txt").read_text() == "mine" and not (out / "adapters/step-2").exists()
    train(fresh=True, seed=1)
    assert outcome(train("out/earlier-2", seed=1)) == outcome(out)
    assert outcome(train("out/earlier-1")) == outcome(train("alone"))


def test_a_failing_reward_leaves_both_adapters_and_a_new_reward_a_new_best(packed_glm, chats, tmp_path):
    (file := tmp_path / "reward.py").write_text(
        "def score(completion_ids, trainer_state, **_):\n"
        "    assert trainer_state.global_step < 3 or trainer_state.max_steps == 3\n"
        "    return [1000 / (1 + trainer_state.global_step) + ids[0] / 100 for ids in completion_ids]\n"
    )
    settings = {"max_tokens": 1, "groups": 1, "group_size": 4, "held_out": 0, "evaluation_samples": 0}

    def train(name, **more):
        return api.rl(packed_glm, f"{file}:score", chats, tmp_path / name, lr=0.01, **settings, **more).parent

    three = train("three", steps=3)
    with pytest.raises(Refusal, match="AssertionError"):
        train("out", steps=50)
    out = tmp_path / "out"
    assert [weights(out / name) for name in ("adapter", "best")] == [
        weights(three / n) for n in ("adapter", "best")
    ]
    file.write_text("def score(completion_ids, **_):\n    return [ids[0] / 100 for ids in completion_ids]\n")
    train("out", steps=20, accept_new_reward=True)
    best = json.loads((out / "evaluation.json").read_text())["best"]
    assert best["step"] > 3 and best["reward_mean"] < 10 and weights(out / "best") != weights(three / "best")


def test_what_leaves_the_state_valid_may_change_and_is_recorded(train, log_of):
    train(steps=2)
    train(steps=3, lr=0.02, evaluate_every=7)
    out = train(steps=4, lr=0.02)
    assert [line["lr"] for line in log_of(out)] == [0.01, 0.01, 0.02, 0.02]
    assert [line["epoch"] for line in log_of(out)] == [0.2, 0.4, 0.6, 0.8]
    assert json.loads((out / "run.json").read_text())["changes"] == [
        {"after_step": 2, "name": "lr", "from": 0.01, "to": 0.02},
        {"after_step": 2, "name": "evaluate_every", "from": 20, "to": 7},
    ]


def test_a_run_resumes_with_the_settings_that_the_command_leaves_unset(
    train, outcome, at_step, packed_glm, chats, tmp_path
):
    at_step([2], send(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(micro_batch_tokens=16)
    out = api.sft(packed_glm, chats, tmp_path / "out").parent
    assert outcome(out) == outcome(train("alone", micro_batch_tokens=16))
    assert len(outcome(api.sft(packed_glm, chats, out, epochs=2).parent)[0]) == 10
    assert len(outcome(api.sft(packed_glm, chats, out, fresh=True).parent)[0]) == 2  # One pass over 19 chats.


def test_resuming_with_other_settings_data_or_base_is_refused_with_the_difference(train, outcome, chats, glm):
    before = outcome(out := train(steps=2))
    with pytest.raises(Refusal, match=r"batch_size was 4 and is 2\. .* --adapter \S+adapter and a new --out"):
        train(batch_size=2)
    with pytest.raises(Refusal, match="already at step 2"):
        train(steps=1)
    with pytest.raises(Refusal, match="the base's content was"):
        api.sft(glm, chats, out, **SETTINGS)
    chats.write_text(chats.read_text().replace("q7", "Q7"))
    with pytest.raises(Refusal, match="the data's content was"):
        train()
    assert outcome(out) == before
    assert len(outcome(train(steps=1, fresh=True))[0]) == 1


def test_a_second_run_into_a_folder_in_use_is_refused(train, outcome):
    before = outcome(out := train(steps=1))
    with (out / ".lock").open() as lock, pytest.raises(Refusal, match="another run is using"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        train(fresh=True)
    assert outcome(out) == before


def poison_next_gradient(model):
    def poison(gradient):
        hook.remove()
        return gradient * torch.nan

    hook = next(iter(model.trainable.values())).parameter.register_hook(poison)


def test_a_step_that_is_not_finite_is_skipped_and_counted(train, outcome, at_step):
    untouched = outcome(train("alone", steps=2))[1]
    at_step([3], poison_next_gradient)
    log, adapter = outcome(train(steps=3))
    assert (log[2]["skipped"], log[2]["grad_norm"], adapter) == (1, None, untouched)


def test_several_such_steps_in_a_row_stop_the_run(train, at_step):
    at_step(range(2, 9), poison_next_gradient)
    with pytest.raises(Refusal, match="not finite in 5 steps in a row"):
        train(steps=9)


def test_keyed_state_outlives_deleted_outputs_and_not_changed_settings_or_the_end(
    packed_glm, chats, train, outcome, at_step, tmp_path, capsys
):
    def run(**changes):
        job = Job(str(packed_glm), tmp_path / "out", states=tmp_path / "states")
        sft.train_sft(job, read_chats(chats), SftSettings.parse(SETTINGS | changes))
        return "Resuming" in capsys.readouterr().err

    at_step([2], send(signal.SIGTERM))
    with pytest.raises(SystemExit):
        run()
    (tmp_path / "out/metrics.jsonl").unlink()
    assert [run(lr=0.02), run()] == [False, True]
    assert outcome(tmp_path / "out") == outcome(train("alone"))
    assert not run()


def test_the_folder_says_what_made_it(train):
    record = json.loads((train(steps=1, seed=7) / "run.json").read_text())
    assert (record["format_version"], record["seed"], record["settings"]["lora"]["rank"]) == (1, 7, 4)
    assert record["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert record["hardware"]["cores"] == os.cpu_count()


def test_the_folder_names_its_data_and_its_reward(packed_glm, chats, tmp_path, nibble):
    (tmp_path / "r.py").write_text("def f(completions):\n    return [0] * len(completions)\n")
    quick = [f"--set={s}" for s in ("max_tokens=1", "group_size=2", "evaluation_samples=0", "lora.rank=2")]
    task = f"{tmp_path}/r.py:f"
    nibble(
        "rl", "--model", packed_glm, "--data", chats, "--task", task, "--out", tmp_path, "--steps=1", *quick
    )
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["data"], record["reward"]) == (str(chats), task)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"rms_norm_eps": 1e-05', '"rms_norm_eps": 0.1', "config.json's content"),
        ("tokenizer.json", '"yes"', '"yea"', "the tokenizer's content"),
        ("generation_config.json", '"eos_token_id": 0', '"eos_token_id": 2', "the tokenizer's content"),
        ("chat_template.jinja", "|>{{", "|> {{", "the chat template's content"),
    ],
)
def test_resuming_notices_a_changed_file_of_the_model(glm, chats, tmp_path, file, old, new, cause):
    model = shutil.copytree(glm, tmp_path / "model")
    api.sft(model, chats, tmp_path / "out", **SETTINGS | {"steps": 1})
    (model / file).write_text((model / file).read_text().replace(old, new))
    with pytest.raises(Refusal, match=cause):
        api.sft(model, chats, tmp_path / "out", **SETTINGS)


@pytest.mark.parametrize(
    ("first", "then"),
    [({}, {"enable_thinking": False}), ({"enable_thinking": False, "a": 1}, {"enable_thinking": False})],
)
def test_resuming_notices_a_template_option_that_came_or_went(train, first, then):
    train(steps=1, template_options=first)
    with pytest.raises(Refusal, match=r"template_options\.\w+ was"):
        train(template_options=then)


def test_fresh_keeps_the_earlier_run_until_it_has_taken_a_step(train, packed_glm, chats):
    def contents():
        return {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}

    out = train(steps=2)
    before = contents()
    with pytest.raises(Refusal, match="max_tokens=500000"):
        api.rl(packed_glm, lambda completions: [], chats, out, fresh=True, max_tokens=500000)
    with pytest.raises(Refusal, match="returned 0 rewards"):
        api.rl(packed_glm, lambda completions: [], chats, out, fresh=True, max_tokens=1)
    with pytest.raises(Refusal, match="too large"):
        train(fresh=True, lr=1e30)
    assert contents() == before


@pytest.mark.parametrize("name", ["adapter", "best", "state"])
def test_a_base_that_lies_in_the_folder_stays_whole(glm, chats, tmp_path, name):
    model = shutil.copytree(glm, tmp_path / "out" / name)
    with pytest.raises(Refusal, match="in the way") if name == "adapter" else nullcontext():
        api.sft(model, chats, tmp_path / "out", fresh=True, **SETTINGS | {"steps": 1})
    assert all((model / file.name).read_bytes() == file.read_bytes() for file in glm.iterdir())
