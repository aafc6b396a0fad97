import pytest

from nibble.tasks.mario import MarioTask
from nibble.tasks.mario.referee import Referee


@pytest.fixture(scope="session")
def task():
    return MarioTask()


@pytest.fixture(scope="session")
def prompt(task):
    return task.prompts[0]


@pytest.fixture(scope="session")
def referee():
    return Referee("1-1")


@pytest.fixture(scope="session")
def winning_moves():
    """Found by a depth-first search. nes-py reaches the flag with them."""
    moves = """
        leap leap run hop run leap run run leap run leap run run leap hop hop hop hop hop run leap
        leap run hop hop run leap hop hop run leap run leap run leap run hop leap run hop hop run
        leap leap run leap leap leap
    """
    return tuple(moves.split())
