"""Plain code runs as in a script, `async` code side by side, and no limit counts the wait for others."""

import asyncio
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
import torch

from nibble.tasks.user import runner


def play(collector, count=2):
    return collector.play(list(collector.task.prompts), count, seed=0)


def rewards(groups):
    return [[score.reward for score in group.scores] for group in groups]


JUDGE = """
import asyncio, time
busy = 0
async def judge(completions, number, log_metric):
    global busy
    log_metric("busy", busy := busy + 1)
    await asyncio.sleep(SECONDS)
    busy -= 1
    return [number[0] + len(text) for text in completions]
def plain(completions):
    time.sleep(SECONDS)
    return [0] * len(completions)
"""


def test_64_groups_under_a_judge_of_two_seconds_are_scored_in_under_six(collector, code):
    collector = collector(code(JUDGE.replace("SECONDS", "2"), "judge"), rows=64)
    began = time.monotonic()
    assert rewards(play(collector)) == [[n + 1, n + 2] for n in range(64)]
    assert time.monotonic() - began < 6


def test_no_more_groups_are_scored_at_once_than_the_limit(collector, code):
    groups = play(collector(code(JUDGE.replace("SECONDS", "0.2"), "judge"), rows=7, concurrent_groups=3))
    assert max(group.scores[0].metrics["reward/busy"] for group in groups) == 3


def test_a_plain_judge_runs_side_by_side_on_threads(collector, code):
    collector, began = (
        collector(code(JUDGE.replace("SECONDS", "0.5"), "plain"), rows=32, task_threads=32),
        time.monotonic(),
    )
    assert len(play(collector)) == 32 and time.monotonic() - began < 8


def test_a_group_is_scored_while_the_others_are_sampled(collector, code, tmp_path):
    source = (
        "async def judge(completions, number):\n    (FOLDER / f'seen {number[0]}').touch(exist_ok=False)\n"
    )
    collector = collector(code(source + "    return [1, 2]", "judge"), rows=2, reward_retries=0)
    sample = collector.sampler.sample

    def slowly(prompts, count, sampling, seed, is_over, watch):
        sampled, deadline = sample(prompts, count, sampling, seed), time.monotonic() + 30
        watch({1: sampled[1]})
        while not (tmp_path / "seen 1").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
            watch({})
        return sampled

    collector.sampler.sample = slowly
    assert rewards(play(collector)) == [[1, 2]] * 2


ORDINARY = """
import asyncio, random, signal, sqlite3, numpy
DB = sqlite3.connect(":memory:")
DB.execute("create table moves (seed)")
class Game:
    def reset(self, *, seed, options):
        self.seed = seed
        random.seed(seed), numpy.random.seed(seed)
        return "Go.", {}
    KIND step(self, action):
        WAIT
        DB.execute("insert into moves values (?)", [self.seed])
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return "On.", random.random() + numpy.random.rand(), action == "bb", False, {"seed": self.seed}
"""


@pytest.mark.parametrize(
    ("kind", "wait"), [("def", "asyncio.run(asyncio.sleep(0))"), ("async def", "await asyncio.sleep(0.01)")]
)
def test_code_for_one_thread_works_as_written(collector, code, kind, wait):
    collector = collector(code(ORDINARY.replace("KIND", kind).replace("WAIT", wait), "Game"), rows=2)
    before = random.getstate()
    for group in play(collector, 8):
        seed = int(group.scores[0].metrics["info/seed"])
        plain, numpys = random.Random(seed), np.random.RandomState(seed)
        expected = [plain.random() + numpys.rand() for _ in range(2)]
        assert [[turn.reward for turn in each.turns] for each in group.trajectories] == [
            pytest.approx(expected)
        ] * 8
    assert random.getstate() == before


def test_episodes_that_do_not_seed_differ_and_repeat(collector):
    class Game:
        def reset(self, **_):
            return "Go.", {}

        def step(self, action):
            return "", random.random() + np.random.rand() + torch.rand(1).item(), True, False, {}

    [first], [second] = (rewards(play(collector(Game), 4)) for _ in range(2))
    assert first == second and len(set(first)) == 4


QUEUEING = """
import asyncio, threading, time
LOCK, TURN = threading.Lock(), asyncio.Lock()
def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
class Game:
    def reset(self, **_): return "Go.", {}
    KIND step(self, action):
        WORK
        return "", 1, True, False, {}
"""


@pytest.mark.parametrize(
    ("kind", "work", "threads"),
    [
        ("def", "with LOCK: time.sleep(0.02)", 1),
        ("def", "with LOCK: time.sleep(0.02)", 64),
        ("def", "compute(0.02)", 64),
        ("async def", "async with TURN: await asyncio.sleep(0.02)", 1),
        ("async def", "time.sleep(0.02); await asyncio.sleep(0.01)", 1),
    ],
)
def test_the_wait_for_a_lock_or_a_core_is_not_counted(collector, kind, work, threads):
    exec(QUEUEING.replace("KIND", kind).replace("WORK", work), names := {})
    strict = {"reward_retries": 0, "max_failure_share": 0}
    assert rewards(
        play(collector(names["Game"], reward_seconds=0.6, task_threads=threads, **strict), 64)
    ) == [[1] * 64]


def test_an_async_environment_that_is_slow_does_not_stall_the_others(collector):
    finished, waiting = [], []

    class Game:
        def reset(self, **_):
            return "Go.", {}

        async def step(self, action):
            if not waiting:
                waiting.append(self)
                while len(finished) < 3:
                    await asyncio.sleep(0.01)
            finished.extend([self] * (action == "bb"))
            return "On.", 1, action == "bb", False, {}

    assert rewards(play(collector(Game, model={"deterministic": False}, reward_seconds=20), 4)) == [[2] * 4]
    assert finished[-1] is waiting[0]


def test_the_groups_of_an_environment_are_judged_side_by_side(collector):
    class Game:
        def reset(self, **_):
            return "Go.", {}

        def step(self, action):
            return "", 1, True, False, {}

    everyone = asyncio.Barrier(6)

    async def judge(completions):
        await everyone.wait()
        return [2, 3]

    assert rewards(play(collector([Game, judge], rows=6, reward_seconds=5))) == [[3, 4]] * 6


def test_plain_code_that_holds_others_up_by_waiting_is_told_once_how_to_overlap(
    collector, monkeypatch, capsys
):
    monkeypatch.setattr(runner, "IDLE_SECONDS_UNSAID", 0.1)
    play(collector(lambda: time.sleep(0.1) or [0, 1], rows=6))
    assert capsys.readouterr().err.count("set task_threads") == 1


def test_a_judge_keeps_one_http_client_over_draws_and_a_request_that_hangs_is_tried_again(collector):
    asked, over = [], threading.Event()

    class Judge(BaseHTTPRequestHandler):
        protocol_version, log_message = "HTTP/1.1", lambda *_: None

        def do_GET(self):
            asked.append(self)
            if asked[0] is self:
                self.close_connection = over.wait(60)
                return
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n%d" % len(self.path[1:]))

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False, timeout=None
        )

        async def judge(completions):
            return [reply.json() for reply in await asyncio.gather(*map(client.get, completions))]

        collector = collector(judge, rows=2, reward_seconds=2)
        assert rewards(play(collector)) == rewards(play(collector)) == [[1, 2]] * 2
        assert collector.retries == 1
        over.set()
        server.shutdown()
