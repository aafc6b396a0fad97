import errno
import fcntl
import json
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import nibble as api
from nibble.data import read_chats
from nibble.errors import Refusal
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
    return lambda folder: (log_of(folder), (folder / "adapter/adapter_model.safetensors").read_bytes())


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action(model)` as each of those steps begins, once."""

    def arrange(steps, action):
        real, left = sft.sft_step, set(steps)

        def step_with_action(step, model, *others):
            if step in left:
                left.remove(step)
                action(model)
            return real(step, model, *others)

        monkeypatch.setattr(sft, "sft_step", step_with_action)

    return arrange


def send(number):
    return lambda _: os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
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
    for file in ("best/adapter_model.safetensors", "evaluation.json"):
        assert (tmp_path / "out" / file).read_bytes() == (tmp_path / "alone" / file).read_bytes()


@pytest.mark.parametrize("file", ["layer-1.safetensors", "state.json", "metrics.jsonl"])
def test_a_damaged_state_falls_back_to_the_one_before(train, outcome, capsys, file):
    damaged = train(steps=3) / "state/step-00000003" / file
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    assert outcome(train()) == outcome(train("alone"))
    assert "step-00000003 is damaged" in (printed := capsys.readouterr().err)
    assert "Resuming after step 2" in printed


def test_a_full_disk_during_a_save_loses_no_earlier_state(train, outcome, monkeypatch):
    def write_half(path, content):
        real(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    out, real = train(steps=2), Path.write_bytes
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_half)
        train()
    assert sorted(state.name for state in (out / "state").iterdir()) == ["step-00000001", "step-00000002"]
    assert outcome(train()) == outcome(train("alone"))


def test_resuming_with_other_settings_data_or_base_is_refused_with_the_difference(train, outcome, chats, glm):
    before = outcome(out := train(steps=2))
    with pytest.raises(Refusal, match=r"lr was 0\.01 and is 0\.02"):
        train(lr=0.02)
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
    with pytest.raises(Refusal, match="max_tokens=5000"):
        api.rl(packed_glm, lambda completions: [], chats, out, fresh=True, max_tokens=5000)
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
