"""The headless core beside nes-py: speed with no cache, and agreement on varied plans.

Random play seldom gets far, so the plans come from a search. They test the emulator and train nothing.
"""

import time
from collections import Counter
from random import Random
from typing import Any

from nibble.system.progress import progress
from nibble.system.provenance import provenance
from nibble.tasks.mario.emulators import open_engine
from nibble.tasks.mario.engine import BUTTONS, LEVELS, Emulator, Inputs
from nibble.tasks.mario.language import MOVES
from nibble.tasks.mario.plans import Plan
from nibble.tasks.mario.referee import Referee

FORMAT_VERSION = 1
FAR = 2000
BEYOND_ANY_FLAG = 10_000
SEARCH_STEPS = 400
PATIENCE = 6  # Steps with no progress before the search turns back.
BARE_EVERY = 7  # Prime to the pattern of `varied_plan`, so that these plans are like the rest.

_HELD = ("right", "right B", "right A", "right A B", "left", "left A", "left B", "left right", "down", "up")
_PADS = [sum(BUTTONS[name] for name in held.split()) for held in (*_HELD, "down right", "A", "B", "")]


def search(game: Emulator, random: Random, goal: int, wildness: float) -> Inputs:
    """A random walk that backs out of deaths and dead ends, until it passes `goal` or runs out of steps."""
    path: list[tuple[Inputs, Any]] = [((), game.start)]
    best = path[0]
    for _ in range(SEARCH_STEPS):
        inputs, position = path[-1]
        step = _random_step(random, wildness)
        position = game.advance(position, step)
        path.append(((*inputs, *step), position))
        x, flag, dead, _ = position.outcome
        if x > best[1].outcome.x or flag:
            best = path[-1]
        if flag or x > goal:
            break
        if dead or (len(path) > PATIENCE and x == path[-1 - PATIENCE][1].outcome.x):
            del path[max(1, len(path) - random.randint(1, PATIENCE + 1)) :]
    return best[0]


def varied_plan(index: int, seed: int) -> Plan:
    """Half are on 1-1, and three in four of those aim beyond x = 2000. The rest take the levels in turn."""
    random = Random(f"{seed} {index}")
    level = LEVELS[1 + index // 2 % (len(LEVELS) - 1)] if index % 2 else "1-1"
    goal = random.choice((random.randrange(FAR, 3100), BEYOND_ANY_FLAG))
    if index % 8 == 6:
        goal = random.randrange(100, FAR)
    wildness = random.choice((0, 0.2, 0.4, 0.6))
    found = search(open_engine("fast", level), random, goal, wildness)
    # The search has not seen this tail, so some plans die in it.
    return Plan(level, [*found, *(held for _ in range(6) for held in _random_step(random, wildness))])


def measure(plans: int, seed: int) -> dict[str, Any]:
    """Each plan is played by one engine and then by the other, on the process's own CPU clock."""
    recorded = provenance()
    games: dict[str, tuple[Emulator, Referee]] = {}
    seconds: dict[str, float] = dict.fromkeys(("fast", "nes-py", "nes-py bare"), 0.0)
    frames: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    disagreements = []

    with progress("Playing", plans) as advance:
        for index in range(plans):
            plan = varied_plan(index, seed)
            if plan.level not in games:
                games[plan.level] = open_engine("fast", plan.level), Referee(plan.level)
            core, referee = games[plan.level]
            ends = {}
            for name, game in (("fast", core), ("nes-py", referee)):
                began = time.process_time()
                ends[name] = game.advance(game.start, plan.inputs)
                seconds[name] += time.process_time() - began
                frames[name] += ends[name].outcome.frames
            ours, theirs = ends["fast"].outcome, ends["nes-py"].outcome
            agree = (ours.x, ours.flag) == (theirs.x, theirs.flag)
            counts.update(
                agree=int(agree),
                same_ram=int(_same_ram(ends["fast"].state, referee)),
                past_2000=int(theirs.x > FAR),
                flags=int(theirs.flag),
                deaths=int(theirs.dead),
            )
            if not agree:
                disagreements.append({"index": index, "fast": ours._asdict(), "nes-py": theirs._asdict()})
            if index % BARE_EVERY == 0:
                seconds["nes-py bare"] += _bare_seconds(referee, plan.inputs, theirs.frames)
                frames["nes-py bare"] += theirs.frames
            advance(note=f"{counts['agree']} of {index + 1} agree")

    speeds = {name: frames[name] / seconds[name] for name in seconds}
    return {
        "format_version": FORMAT_VERSION,
        "plans": plans,
        "seed": seed,
        "levels": len(games),
        **counts,
        "disagreements": disagreements,
        "frames": dict(frames),
        "frames_a_second": {name: round(speed) for name, speed in speeds.items()},
        "speedup": round(speeds["fast"] / max(speeds["nes-py"], speeds["nes-py bare"]), 1),
        **recorded,
    }


def table(result: dict[str, Any]) -> str:
    rows = {f"{name}, frames a second": f"{speed:,}" for name, speed in result["frames_a_second"].items()}
    rows["fast over the faster nes-py"] = f"{result['speedup']}x"
    for title, key in (
        ("same flag and furthest x", "agree"),
        ("same RAM at the end", "same_ram"),
        (f"pass x = {FAR}", "past_2000"),
        ("win", "flags"),
        ("die", "deaths"),
    ):
        rows[title] = f"{result[key]} of {result['plans']}"
    return "\n".join(f"{title:<32}{value:>12}" for title, value in rows.items())


def _random_step(random: Random, wildness: float) -> Inputs:
    if random.random() < wildness:
        return [(random.choice(_PADS), random.randint(1, 31))]
    return random.choice(list(MOVES.values()))


def _same_ram(state: bytes, referee: Referee) -> bool:
    from nibble.tasks.mario.fast import game_ram  # Late, so that `open_engine` is first to miss numba.

    return game_ram(state) == game_ram(bytes(referee.env.ram))


def _bare_seconds(referee: Referee, inputs: Inputs, frames: int) -> float:
    """nes-py at its fastest: native frames alone, with no reward, no `info` and no check for the end."""
    pads = [buttons for buttons, held in inputs for _ in range(held)][:frames]
    referee.env.reset()
    frame = referee.env._frame_advance
    began = time.process_time()
    for buttons in pads:
        frame(buttons)
    return time.process_time() - began
