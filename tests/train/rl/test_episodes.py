import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import adapter_files
import pytest
import torch
from peft import PeftModel
from tiny_models import adapted, relative_error
from transformers import AutoModelForCausalLM

import nibble as api
from nibble.api.tasks import open_task
from nibble.checkpoint.adapter import save_adapter
from nibble.data.sources import open_source
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.model.lora.adapters import extract_adapter
from nibble.sampling import Question
from nibble.sampling.engine.pages import Pages, Reservations
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.train.optimizer import Optimizer
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.rl.groups import Collector
from nibble.train.rl.patience import Patience
from nibble.train.rl.update import Policy
from nibble.train.trainer import Trainer

QUICK = {"max_tokens": 3, "group_size": 4, "evaluation_samples": 0}
QUICK |= {"lora": {"rank": 8}, "model": {"device": "cpu"}}


class Scripted:
    """An action of odd length earns 1, and the second such ends the episode."""

    def reset(self, *, seed, options):
        self.seed, self.turn, self.earned = seed, 0, 0
        return f"seed {seed}", {}

    def step(self, action):
        self.turn, self.earned = self.turn + 1, self.earned + len(action) % 2
        return f"turn {self.turn}", len(action) % 2, self.earned == 2, False, {"solved": self.earned == 2}


class Forgetful(Scripted):
    keeps_history = False


@pytest.fixture
def collector(glm):
    def make(environment, **settings):
        settings, model = RlCommandSettings.parse(QUICK | settings), adapted(glm)
        task = open_task(environment, None, settings)
        return Collector(
            EmbeddedSampler(model, settings=settings.engine), Template(glm, {}), task, settings, model
        )

    return make


def play(collector, count=4, groups=1):
    return collector.play(list(collector.task.prompts) * groups, count, seed=0)


@pytest.mark.parametrize(
    ("environment", "discount", "budget"),
    [(Scripted, None, 4096), (Scripted, 0.5, 30), (Forgetful, 0.5, 4096)],
)
def test_logprobs_and_gradient_are_those_of_transformers(
    collector, glm, tmp_path, environment, discount, budget
):
    """In micro-batches of 30 tokens, the episodes share their first observation."""
    sizes = {"max_turns": 4, "max_tokens": 6, "micro_batch_tokens": budget}
    collector = collector(environment, **sizes, discount=discount, betas=(0, 0), clip_grad=1e9)
    model, [group] = collector.sampler.engine.model, play(collector, 6)
    assert len({len(trajectory.turns) for trajectory in group.trajectories}) > 1 and not group.uniform
    save_adapter(tmp_path / "adapter", extract_adapter(model, str(glm)))
    trainer = Trainer(optimizer := Optimizer(model, collector.settings))
    assert Policy(trainer, collector.settings).update(1, [group])["logprob_gap"] < 1e-5
    assert trainer.budget._has_shared == (budget == 30)

    base = AutoModelForCausalLM.from_pretrained(glm, dtype=torch.float32, experts_implementation="eager")
    reference = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    sums, returns = [], []
    for trajectory in group.trajectories:
        tokens, rewards = [], [len(turn.text) % 2 for turn in trajectory.turns]
        for number, turn in enumerate(trajectory.turns):
            tokens = [*(tokens if environment is Scripted else ()), *turn.context, *turn.tokens]
            logits = reference(torch.tensor([tokens])).logits[0, -len(turn.tokens) - 1 : -1]
            chosen = logits.log_softmax(-1)[range(len(turn.tokens)), turn.tokens]
            assert turn.rollout.logprobs == pytest.approx(chosen.tolist(), abs=1e-4)
            sums.append(chosen.sum())
            returns.append(
                sum(r * 0.5**n for n, r in enumerate(rewards[number:])) if discount else sum(rewards)
            )
    among = torch.tensor(returns) if discount else group.rewards
    advantages = ((torch.tensor(returns) - among.mean()) / among.std()).float()
    (-advantages @ torch.stack(sums) / sum(len(each.tokens) for each in group.trajectories)).backward()
    name = "model.layers.0.mlp.down_proj.lora_B"
    expected = reference.get_parameter(f"base_model.model.{name}.default.weight").grad
    assert relative_error(optimizer.tensors()[f"{name}.exp_avg"][0], expected) < 1e-4


def test_a_group_shares_a_seed_and_each_group_has_a_new_one(collector):
    collector = collector(Scripted, groups=2, dynamic_sampling=False, max_turns=1)
    groups = [*collector.sample_step(0)[0], *collector.sample_step(2)[0]]
    seen = [{each.turns[0].seen[0]["content"] for each in group.trajectories} for group in groups]
    assert list(map(len, seen)) == [1] * 4 and len(set.union(*seen)) == 4


@pytest.mark.parametrize("task", [Scripted, lambda completions: [0] * len(completions)])
def test_a_rows_template_options_reach_its_prompt(glm, task):
    source = "{{ mark }}{% for m in messages %}/{{ m.content }}{% endfor %}<|end|>"
    settings, model = RlCommandSettings.parse(QUICK | {"max_turns": 1}), adapted(glm)
    rows = [{"prompt": "q", "chat_template_kwargs": {"mark": "yes"}}, {"prompt": "q"}]
    task, template = open_task(task, open_source(rows), settings), Template(glm, {}, source)
    groups = play(Collector(EmbeddedSampler(model), template, task, settings, model), 1)
    read = [template.decode(group.trajectories[0].turns[0].context) for group in groups]
    assert [text.partition("/")[0] for text in read] == ["yes", ""]


def test_a_later_turn_computes_only_its_own_tokens(collector):
    collector, rows = collector(Scripted), []
    run = (engine := collector.sampler.engine)._collect
    engine._collect = lambda batch, wait: rows.append(batch.rows) or run(batch, wait)
    [[trajectory]] = (group.trajectories for group in play(collector, 1))
    [example] = trajectory.examples()
    assert len(trajectory.turns) > 1 and sum(rows) == len(example.prompt) + len(example.completion) - 1


def test_an_engine_that_looks_ahead_as_on_a_gpu_and_is_short_of_batch_slots_plays_the_same(collector):
    plain, ahead = collector(Scripted), collector(Scripted, engine={"seats": 3})
    ahead.sampler.engine.looks_ahead = True
    for each in (plain, ahead):
        each.sampling = replace(each.sampling, max_tokens=12, stop_tokens=frozenset(range(0, 320, 6)))
    [expected], [found] = (play(each, 6) for each in (plain, ahead))
    for ours, theirs in zip(found.rollouts, expected.rollouts, strict=True):
        assert ours.tokens == theirs.tokens and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


class Endless(Scripted):
    def step(self, action):
        return "more", 1.0, False, False, {}


@pytest.mark.parametrize("limit", [{"max_turns": 3}, {"max_length": 60}])
def test_an_episode_that_outgrows_a_limit_is_cut(collector, limit):
    for trajectory in play(collector(Endless, **limit))[0].trajectories:
        [example] = trajectory.examples()
        assert trajectory.cut_by in limit and trajectory.score.reward == len(trajectory.turns) > 1
        assert len(trajectory.turns) <= limit.get("max_turns", 99)
        assert len(example.prompt) + len(example.completion) <= limit.get("max_length", 4096)
    assert not any(trajectory.cut for trajectory in play(collector(Scripted))[0].trajectories)


@pytest.mark.parametrize(
    ("words", "size"),
    [
        (20, r"\d+ tokens, with the latest observation,"),
        (90_000, r"\d+ tokens and an observation of 450,000 characters"),
    ],
)
def test_the_first_episode_that_cannot_fit_is_named_with_the_sizes(collector, capsys, words, size):
    class Wordy(Scripted):
        def step(self, action):
            return "more " * words, 1.0, False, False, {}

    collector = collector(Wordy, max_length=60)
    assert {each.cut_by for _ in range(2) for each in play(collector)[0].trajectories} == {"max_length"}
    assert len(re.findall(f"turn 1: {size} leave no room within max_length=60", capsys.readouterr().err)) == 1


def test_a_cache_too_small_for_the_limit_serves_short_episodes_and_refuses_a_long_one(collector):
    class Long(Scripted):
        def reset(self, *, seed, options):
            return "more " * 400, {}

    small = {"engine": {"cache_gb": 1.5e-4}, "max_turns": 2}
    assert len(play(collector(Scripted, **small))[0].trajectories) == 4
    with pytest.raises(Refusal, match=r"up to 2,005 tokens, prompt included, needs a cache of .* enough for"):
        play(collector(Long, **small))


@pytest.mark.parametrize("max_length", [None, 3000])
def test_a_run_cuts_the_episode_that_outgrows_its_cache(glm, tmp_path, capsys, max_length):
    class Wordy(Scripted):
        def step(self, action):
            return "more " * 400, 1.0, False, False, {}

    settings = QUICK | {"engine": {"cache_gb": 1.5e-4}, "max_length": max_length, "steps": 1}
    api.rl(glm, Wordy, out=tmp_path / "out", **settings)
    assert re.search(
        r"within the \d+ tokens that fit in memory. That episode is cut", capsys.readouterr().err
    )


def test_a_turn_keeps_the_routes_of_what_it_adds_whether_or_not_the_sampler_gives_the_others(
    collector, monkeypatch
):
    monkeypatch.setattr("nibble.sampling.engine.core.can_replay", lambda _: True)

    def routes():
        (playing := collector(Scripted, max_turns=3)).sampler.engine.keep_routes()
        return [
            [turn.rollout.routes.tolist() for turn in each.turns] for each in play(playing)[0].trajectories
        ]

    brief = routes()
    monkeypatch.setattr("nibble.train.rl.episode.Question", lambda *fields: Question(*fields[:4]))
    assert brief == routes() and max(map(len, brief)) > 1


def test_on_threads_a_slow_environment_does_not_stall_the_others(collector):
    """The first to step waits until the other three have played all their turns."""
    is_first, others = threading.Lock(), threading.Semaphore(0)

    class Slow(Scripted):
        def step(self, action):
            self.turn += 1
            if is_first.acquire(blocking=False):
                assert all(others.acquire(timeout=30) for _ in range(3))
            elif self.turn == 3:
                others.release()
            return "more", 0.0, self.turn == 3, False, {}

    [group] = play(collector(Slow, model={"device": "cpu", "deterministic": False}, task_threads=4))
    assert [len(trajectory.turns) for trajectory in group.trajectories] == [3] * 4


def test_on_a_gpu_the_sampler_stops_waiting_for_a_slow_environment_and_says_so_once(collector, capsys):
    class Slow(Scripted):
        async def step(self, action):
            self.turn += 1
            if not waiting:
                waiting.append(self)
                while len(ended) < 3:
                    await asyncio.sleep(0.01)
            ended.extend([self] * (self.turn == 3))
            return "more", 0.0, self.turn == 3, False, {}

    collector = collector(Slow)
    collector._patience = Patience(collector.task, collector.settings, on_cpu=False, on_server=False)
    for _ in range(2):
        waiting, ended = [], []
        play(collector)
        assert ended[-1] is waiting[0] and len(ended) == 4
    assert capsys.readouterr().err.count("go on as their replies come") == 1


@pytest.mark.parametrize("way", ["async", "threads"])
def test_episodes_repeat_to_the_bit_however_their_replies_are_delayed(collector, way):
    """Turns differ in length, and one reply takes longer than a GPU would wait."""
    delays = []

    class Threads(Scripted):
        def step(self, action):
            time.sleep(delays.pop() if delays else 0)
            return super().step(action)

    class Async(Scripted):
        async def step(self, action):
            await asyncio.sleep(delays.pop() if delays else 0)
            return super().step(action)

    settings = {"max_turns": 3, "task_threads": 1 if way == "async" else 6}
    collector, played = collector(Async if way == "async" else Threads, **settings), []
    collector.sampling = replace(collector.sampling, max_tokens=20, stop_tokens=frozenset(range(0, 320, 9)))
    for slowest in (0, 0.6):
        delays[:] = [*(slowest * random.Random(n).random() / 6 for n in range(12)), slowest]
        played.append([(each.tokens, each.logprobs) for each in play(collector, 6)[0].rollouts])
    assert played[0] == played[1] and len({len(tokens) for tokens, _ in played[0]}) > 3


def test_the_pages_of_ended_episodes_give_way_before_those_of_one_that_has_waited_longer():
    pages = Pages(7)
    reserved, prompt = Reservations(pages), [0] * 16
    for episode in (1, 2, 3):
        tokens = prompt + [episode] * 32
        holding = pages.holding(pages.find(tokens))
        holding.grow(48 - len(holding.slots))
        holding.release(tokens)
        reserved.keep(episode, tokens)
    for episode in (2, 3):
        reserved.keep(episode, ())
    pages.holding([]).grow(4 * 16)
    assert [len(pages.find(prompt + [episode] * 32)) for episode in (1, 2, 3)] == [3, 1, 1]


class Letters:
    turn = 0

    def reset(self, *, seed, options):
        return "go", {}

    def step(self, action):
        self.turn += 1
        return "again", action.isalpha() / 2, self.turn == 2, False, {"turn": self.turn}


def test_reward_rises(packed_glm, tmp_path, log_of):
    settings = QUICK | {"max_tokens": 1, "group_size": 16, "temperature": 0.5, "lr": 3e-3, "steps": 12}
    api.rl(packed_glm, Letters, None, tmp_path, discount=0, **settings)
    first, *_, last = log_of(tmp_path)
    assert first["reward_mean"] < 0.6 and last["reward_mean"] > 0.8
    assert (last["turns"], last["truncated"], last["info/turn"]) == (2, 0, 2)


def test_a_run_names_the_limit_that_cut_its_episodes_and_counts_its_samples(nibble, glm, tmp_path, log_of):
    (tmp_path / "game.py").write_text(
        "class Game:\n    def reset(self, **_): return 'go', {}\n"
        "    def step(self, action): return '', 2, False, True, {}"
    )
    settings = QUICK | {"steps": 1, "evaluation_samples": 3, "dynamic_sampling": False}
    arguments = [f"--set={key}={value}" for key, value in settings.items()]
    said = nibble(
        "rl", f"--model={glm}", f"--task={tmp_path}/game.py:Game", f"--out={tmp_path}/rl", *arguments
    )
    assert "cut off by the environment" in said and "2 before, 2 after, over 3 samples each" in said
    [line] = log_of(tmp_path / "rl")
    assert (line["truncated"], line["cut_by"]) == (1, {"environment": 1})
    headings, cells = nibble("report", tmp_path / "rl").splitlines()[:2]
    assert headings.endswith("samples in each") and cells.split()[-1] == "3"
    assert "cut off by environment" in (tmp_path / "rl/report.html").read_text()


ENVIRONMENT = """
import os, pathlib, signal
class Doubling:
    steps = 0
    def reset(self, *, seed, options):
        self.left = options["turns"]
        return f"{seed}", {}
    def step(self, action):
        Doubling.steps, self.left = Doubling.steps + 1, self.left - 1
        if Doubling.steps == 22 and (order := pathlib.Path(__file__).with_name("order")).exists():
            number = int(order.read_text())
            order.unlink()
            os.kill(os.getppid(), number) if number else 1 / 0
        return action * 2, len(action), not self.left, False, {}
def short(completions, turns, **_):
    assert [message["role"] for message in completions[0]] == ["assistant", "user", "assistant"]
    return [float(len(chat[-1]["content"]) < 4) for chat in completions]
"""


@pytest.fixture
def command(packed_glm, tmp_path):
    (tmp_path / "game.py").write_text(ENVIRONMENT)
    (tmp_path / "rows.csv").write_text("turns\n2\n")
    tasks = [f"--task={tmp_path}/game.py:{name}" for name in ("Doubling", "short=0.25")]
    settings = [
        f"--set={key}={value}"
        for key, value in (QUICK | {"steps": 4, "groups": 1, "save_seconds": 0}).items()
    ]
    return ["rl", f"--model={packed_glm}", *tasks, f"--data={tmp_path}/rows.csv", *settings]


def weights(folder):
    return adapter_files.weights(folder / "adapter")


def test_a_failure_in_mid_episode_names_the_place_and_loses_nothing(nibble, command, tmp_path, log_of):
    nibble(*command, f"--out={tmp_path}/whole")
    line = log_of(tmp_path / "whole")[0]
    assert line["reward_mean"] == pytest.approx(line["reward/Doubling"] + 0.25 * line["reward/short"])
    (tmp_path / "order").write_text("0")
    named = (
        r"game.py, line 13\) raised ZeroDiv.* row .*rows.csv, line 2 and seed \d+, at turn 2, on the action"
    )
    with pytest.raises(Refusal, match=named):
        nibble(*command, f"--out={tmp_path}/broken", "--set=reward_retries=0", "--set=max_failure_share=0")
    assert "Resuming after step 2" in nibble(*command, f"--out={tmp_path}/broken")
    assert log_of(tmp_path / "broken") == log_of(tmp_path / "whole")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_episodes_played_ahead_are_a_step_old_and_outlast_a_stop(packed_glm, tmp_path, log_of):
    def run(out, steps):
        settings = {"max_lag": 1, "max_turns": 2, "dynamic_sampling": False, "discount": 0.5, "lr": 0.01}
        api.rl(packed_glm, Scripted, None, tmp_path / out, steps=steps, **QUICK, **settings)
        return log_of(tmp_path / out), weights(tmp_path / out)

    log, _ = whole = run("whole", 3)
    assert [line["lag"] for line in log] == [0, 1, 1]
    assert log[0]["logprob_gap"] < 1e-4 < 1e-2 < log[1]["logprob_gap"]
    run("parts", 2)
    assert run("parts", 3) == whole


def test_a_failure_that_passes_leaves_no_trace_in_the_weights(nibble, command, tmp_path, log_of):
    nibble(*command, f"--out={tmp_path}/whole")
    (tmp_path / "order").write_text("0")
    nibble(*command, f"--out={tmp_path}/tried")
    assert [line["retries"] for line in log_of(tmp_path / "tried")] == [0, 0, 1, 0]
    assert weights(tmp_path / "tried") == weights(tmp_path / "whole")


@pytest.mark.slow
def test_a_kill_in_mid_episode_resumes_to_the_same_result(nibble, command, tmp_path, log_of):
    nibble(*command, f"--out={tmp_path}/whole")
    (tmp_path / "order").write_text(str(int(signal.SIGKILL)))
    killed = subprocess.run([sys.executable, "-m", "nibble", *command, f"--out={tmp_path}/killed"])
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming after step 2" in nibble(*command, f"--out={tmp_path}/killed")
    assert log_of(tmp_path / "killed") == log_of(tmp_path / "whole")
    assert weights(tmp_path / "killed") == weights(tmp_path / "whole")
    assert json.loads((tmp_path / "killed/evaluation.json").read_text())["greedy"]["text"]
