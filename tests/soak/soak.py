"""A long RL run whose environment and judge fail, hang or crash, while it is signalled and loses its output.

    python tests/soak/soak.py RECORD.json

The stops fall in the first half of the steps. One process takes the second half, where memory is watched.
Nothing is saved by the clock, so each step that survives a stop was saved because of it.
"""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from nibble.system.files import write_json
from nibble.system.provenance import provenance

STEPS, STOPS, FAULTY_SHARE, READINGS = 300, 9, 0.01, 5
NIBBLE = [sys.executable, "-m", "nibble"]
SHAPE = "{num_hidden_layers: 1, first_k_dense_replace: 0, hidden_size: 64, moe_intermediate_size: 32}"
SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
SETTINGS = {"group_size": 4, "max_tokens": 3, "max_turns": 3, "evaluation_samples": 4, "lora.rank": 8}
SETTINGS |= {"dynamic_sampling": "false", "save_seconds": 1e6, "model.device": "cpu"}

CODE = """
import asyncio, ctypes, random, sqlite3, time

CHANCE, MOVES = random.SystemRandom(), sqlite3.connect(":memory:")

def fault(who):
    kind = CHANCE.choice(["raise", "hang", "crash"]) if CHANCE.random() < SHARE else "none"
    with open("calls.txt", "a") as calls:
        calls.write(f"{who} {kind}\\n")
    print(who, "was called")
    if kind == "raise":
        raise ConnectionError("the line is down")
    if kind == "crash":
        ctypes.CDLL(None)._exit(1)
    return 1e6 * (kind == "hang")

class Game:
    def reset(self, *, seed, options):
        time.sleep(fault("environment"))
        random.seed(seed)
        return f"say {random.randint(1, 9)}", {}

    def step(self, action):
        time.sleep(fault("environment"))
        [(length,)] = MOVES.execute("select length(?)", [action.encode()])
        return f"say {random.randint(1, 9)}", length / 10, random.random() < 0.5, False, {}

async def judge(completions, **_):
    await asyncio.sleep(fault("judge"))
    return [len(set(chat[-1]["content"])) / 10 for chat in completions]

async def slow_judge(completions, **_):
    await asyncio.sleep(2)
    return list(map(len, completions))
"""


def command(model, out, tasks, **settings):
    flags = [f"--set={name}={value}" for name, value in (SETTINGS | settings).items()]
    return [
        *NIBBLE,
        "rl",
        f"--model={model}",
        f"--out={out}",
        *(f"--task=faulty.py:{task}" for task in tasks),
        *flags,
    ]


def read_log(out):
    text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Attempt:
    """One start of the command, as the leader of a process group, with a pipe for all its output."""

    def __init__(self, arguments, folder):
        self.out, self.said = folder / "rl", b""
        self.run = subprocess.Popen(
            arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        os.set_blocking(self.run.stdout.fileno(), False)
        self.trainer, self.seen = psutil.Process(self.run.pid), set()

    def follow(self, until):
        """Until the log has so many steps, or the run has ended."""
        log = self.out / "metrics.jsonl"
        while self.run.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") >= until):
            with suppress(psutil.Error):
                self.seen.update(self.trainer.children(recursive=True))
            if not self.run.stdout.closed:
                self.said = (self.said + (self.run.stdout.read() or b""))[-3000:]
            time.sleep(0.1)

    def stop(self, number):
        """A terminal signals the process group. A scheduler's SIGTERM goes to every process of the job."""
        for child in self.trainer.children(recursive=True) if number == signal.SIGTERM else ():
            with suppress(psutil.Error):
                child.send_signal(number)
        os.killpg(self.run.pid, number)

    def reading(self):
        workers = 0
        for child in self.trainer.children(recursive=True):
            with suppress(psutil.Error):
                workers += child.memory_info().rss
        trainer = self.trainer
        sizes = {"trainer_mb": round(trainer.memory_info().rss / 1e6), "workers_mb": round(workers / 1e6)}
        return sizes | {"open_files": trainer.num_fds(), "threads": trainer.num_threads()}

    def end(self, status):
        """Returns how many of its processes outlived it."""
        self.follow(float("inf"))
        self.run.stdout.close()
        assert self.run.returncode == status, (self.run.returncode, self.said.decode(errors="replace"))
        return sum(map(is_alive, self.seen))


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def soak(folder, model, steps, stops, share):
    (folder / "faulty.py").write_text(CODE.replace("SHARE", str(share)))
    arguments = command(model, "rl", ["Game", "judge"], steps=steps, groups=4, reward_seconds=1)
    chance, out, found, outlived = random.Random(0), folder / "rl", [], 0
    # Every other stop finds the pipe closed, as Ctrl-C leaves it under `| tee`.
    kinds = [(SIGNALS[number % 3], number % 2 == 0) for number in range(stops)]
    chance.shuffle(kinds)
    for after, (number, breaks_pipe) in zip(
        sorted(chance.sample(range(1, steps // 2), stops)), kinds, strict=True
    ):
        before, attempt = read_log(out), Attempt(arguments, folder)
        attempt.follow(max(after, len(before) + 1))
        time.sleep(chance.uniform(0, 0.3))
        if breaks_pipe:
            attempt.run.stdout.close()
        attempt.stop(number)
        outlived += attempt.end(128 + number)
        log = read_log(out)
        assert log[: len(before)] == before, "a finished step was taken again"
        saved = max(int(state.name.removeprefix("step-")) for state in out.glob("state/step-*"))
        found.append(
            {"signal": number.name, "broken_pipe": breaks_pipe, "finished": len(log), "saved": saved}
        )

    before, attempt, memory = read_log(out), Attempt(arguments, folder), {}
    for reading in range(READINGS):
        attempt.follow(step := steps // 2 + (steps // 2 - 2) * (reading + 1) // READINGS)
        with suppress(psutil.Error):
            memory[step] = attempt.reading()
        if reading == READINGS // 2:
            attempt.run.stdout.close()
    outlived += attempt.end(0)
    log = read_log(out)
    assert log[: len(before)] == before and [line["step"] for line in log] == list(range(1, steps + 1))
    assert (out / "evaluation.json").exists()
    totals = {
        name: sum(line[name] for line in log) for name in ("retries", "dropped_episodes", "dropped_groups")
    }
    return {
        "steps": steps,
        "episodes": log[-1]["rollouts"],
        "faulty_share": share,
        "calls": dict(sorted(Counter((folder / "calls.txt").read_text().splitlines()).items())),
        **totals,
        "stops": found,
        "steps_lost": sum(stop["finished"] - stop["saved"] for stop in found),
        "processes_left": outlived,
        "by_step": memory,
    }


def time_slow_judge(folder, model):
    """One step of 64 groups, under a judge that takes two seconds for each."""
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"say {n}"}) + "\n" for n in range(64))
    )
    arguments = command(model, "judged", ["slow_judge"], steps=1, groups=64, held_out=0)
    subprocess.run([*arguments, "--data=prompts.jsonl"], cwd=folder, check=True)
    [line] = read_log(folder / "judged")
    return {
        "judge_seconds": 2,
        **{name: line[name] for name in ("groups", "sampling_seconds", "reward_seconds")},
    }


def main(record):
    origin = provenance()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chats = [{"prompt": f"say {n}", "completion": str(n)} for n in range(12)]
        (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        base = ["base", "--out=base", "--data=chats.jsonl", "--steps=2", f"--set=shape={SHAPE}"]
        for arguments in (base, ["quantize", "base", "packed", "--pack=all", "--rounding=nearest"]):
            subprocess.run([*NIBBLE, *arguments], cwd=folder, check=True)
        began, cpu = time.monotonic(), cpu_seconds()
        result = soak(folder, "packed", STEPS, STOPS, FAULTY_SHARE)
        result |= {"seconds": round(time.monotonic() - began), "cpu_seconds": round(cpu_seconds() - cpu)}
        result["slow_judge"] = time_slow_judge(folder, "packed")
    print(json.dumps(result, indent=1))
    write_json(record, {"format_version": 1, **origin, **result})


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main(Path(sys.argv[1]))
