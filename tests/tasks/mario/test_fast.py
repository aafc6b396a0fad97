from itertools import pairwise
from random import Random

import pytest

from nibble.bench.emulator import search
from nibble.tasks.mario.engine import BUTTONS
from nibble.tasks.mario.fast import FastEngine, game_ram
from nibble.tasks.mario.language import MOVES
from nibble.tasks.mario.referee import Referee

RIGHT, LEFT, DOWN, START, A = (BUTTONS[name] for name in ("right", "left", "down", "start", "A"))
FRAME_COUNTER, AREA_TYPE, UNDERGROUND = 0x09, 0x74E, 2


def rams_of_both(level, inputs):
    """The RAM of nes-py after each frame, having checked that the core's is the same."""
    core, referee = FastEngine(level), Referee(level)
    rams = []
    end = referee.advance(referee.start, inputs, lambda _: rams.append(bytes(referee.env.ram)))
    position = core.start
    pads = [buttons for buttons, frames in inputs for _ in range(frames)]
    for frame, (buttons, ram) in enumerate(zip(pads, rams, strict=False)):
        position = core.advance(position, [(buttons, 1)])
        assert game_ram(position.state) == game_ram(ram), f"frame {frame}"
    assert position.outcome == end.outcome
    return rams


@pytest.fixture
def onto_the_pipe(winning_moves):
    approach = [held for move in winning_moves[:13] for held in MOVES[move]]
    return [*approach, (RIGHT | A, 26), (LEFT, 4), (0, 30), (DOWN, 1)]


@pytest.mark.parametrize("level", ["1-1", "1-4", "2-2", "3-1", "4-1", "5-1"])
def test_ram_is_that_of_nes_py_after_every_frame(level):
    inputs = search(FastEngine(level), Random(level), goal=450, wildness=0.4)
    assert len(rams_of_both(level, inputs)) > 150


def test_frames_that_a_busy_game_drops_are_dropped():
    rams = rams_of_both("2-1", search(FastEngine("2-1"), Random("2-1"), goal=1200, wildness=0.4))
    counters = [ram[FRAME_COUNTER] for ram in rams]
    lost = sum(1 - (after - before) % 256 for before, after in pairwise(counters))
    assert lost > 0


def test_a_pipe_is_skipped_as_the_environment_skips_it(onto_the_pipe):
    rams = rams_of_both("1-1", [*onto_the_pipe, (DOWN, 5), (RIGHT, 100)])
    assert rams[-1][AREA_TYPE] == UNDERGROUND


def test_a_game_paused_inside_a_pipe_is_lost_and_does_not_hang(onto_the_pipe, referee, monkeypatch):
    monkeypatch.setattr("nibble.tasks.mario.referee.LONGEST_SCENE", 200)
    inputs = [*onto_the_pipe, (DOWN | START, 3)]
    core = FastEngine("1-1")
    outcome = referee.advance(referee.start, inputs).outcome
    assert outcome.dead
    assert core.advance(core.start, inputs).outcome == outcome
