import json
import shutil
from itertools import pairwise

import pytest
from adapter_files import weights

import nibble
from nibble.train.run import samples
from nibble.train.run.samples import Samples

QUICK = {"max_tokens": 2, "group_size": 4, "evaluation_samples": 0, "lora": {"rank": 2}, "lr": 0.01}


class Twice:
    def reset(self, *, seed, options):
        self.left = 2
        return "first", {}

    def step(self, action):
        self.left -= 1
        return "second", sum(map(ord, action)) % 7, not self.left, False, {}


def half(completions, **_):
    return [0.5] * len(completions)


def read(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_bytes().splitlines()]


def kept(folder, episodes_by_step):
    store = Samples(folder, {})
    for step, episodes in enumerate(episodes_by_step, 1):
        store.add(step, episodes)
    store.write()
    return read(folder)


def episode(*texts):
    return {"prompt": "p", "messages": [{"role": "user", "content": text} for text in texts]}


@pytest.mark.parametrize("steps", [1, 24, 25, 100, 769, 3000])
def test_the_first_steps_the_last_and_an_even_spread_stay_within_the_bound(tmp_path, steps):
    found = [line["step"] for line in kept(tmp_path, [[episode("a")]] * steps)]
    assert len(found) <= 32 and found == sorted(set(found))
    assert {step for step in range(1, steps + 1) if step <= 4 or step > steps - 4} <= set(found)
    assert all(later - step <= max(steps / 12, 1) for step, later in pairwise(found))


def test_a_long_episode_loses_its_middle_and_short_texts_stay_whole(tmp_path):
    long, short = "begin" + "x" * 10**6 + "end\ud83d", "y" * 3000
    wordy, endless = kept(tmp_path, [[episode(long, short, long), episode(*map(str, range(1000)))]])
    first, second, _ = texts = [message["content"] for message in wordy["messages"]]
    assert first.startswith("begin") and first.endswith("end?") and "995,509 characters left out" in first
    assert second == short and sum(map(len, texts)) < samples.MOST_CHARACTERS + 100
    texts = [message["content"] for message in endless["messages"]]
    assert texts == [*map(str, range(24)), "[952 messages left out]", *map(str, range(976, 1000))]


def test_a_run_keeps_its_best_and_worst_episodes_and_a_killed_one_keeps_the_same(glm, tmp_path, log_of):
    def train(name, steps):
        nibble.rl(glm, [Twice, half], None, tmp_path / name, steps=steps, max_step_kl=1e-3, **QUICK)

    train("alone", 3)
    log, lines = log_of(tmp_path / "alone"), read(tmp_path / "alone")
    for step, (best, _, worst) in zip(log, (lines[:3], lines[3:6], lines[6:]), strict=True):
        assert (best["reward"], worst["reward"]) == (max(step["rewards"]), min(step["rewards"]))
        assert best["rewards"] == {"Twice": best["reward"] - 0.5, "half": 0.5}
        asked, answer, again, last = best["messages"]
        assert (asked["content"], again["content"], last["role"]) == ("first", "second", "assistant")
        assert answer["reward"] == sum(map(ord, answer["content"])) % 7

    train("killed", 1)
    train("killed", 2)
    shutil.rmtree(tmp_path / "killed/state/step-00000002")  # As if it had been killed before that save.
    train("killed", 1)
    assert read(tmp_path / "killed") == lines[:3]
    train("killed", 3)
    assert read(tmp_path / "killed") == lines

    # The bound on a step, which has acted at every step, leaves nothing that a resumed run lacks.
    assert all(0 < step["step_scale"] < 1 for step in log) and log_of(tmp_path / "killed") == log
    assert weights(tmp_path / "alone/adapter") == weights(tmp_path / "killed/adapter")


def test_a_file_that_a_reward_writes_to_is_left_to_it_and_an_earlier_runs_goes(glm, chats, tmp_path, capsys):
    def logs(completions, trainer_state):
        if trainer_state.global_step == 1:
            with (tmp_path / "out/samples.jsonl").open("a") as file:
                file.write('{"step":2,"mine":true}\n')
        return half(completions)

    nibble.rl(glm, logs, chats, tmp_path / "out", steps=3, groups=1, max_draws=1, **QUICK)
    nibble.rl(glm, half, chats, tmp_path / "out", steps=1, fresh=True, **QUICK)
    assert read(tmp_path / "out")[3:] == [{"step": 2, "mine": True}]
    assert capsys.readouterr().err.count("samples.jsonl is someone else's") == 2

    nibble.rl(glm, half, chats, tmp_path / "other", steps=1, **QUICK)
    assert len(read(tmp_path / "other")) == 3
    nibble.sft(glm, chats, tmp_path / "other", steps=1, fresh=True, batch_size=1, lora={"rank": 2})
    assert not {"samples.jsonl", "evaluation.json"} & {path.name for path in tmp_path.glob("other/*")}
