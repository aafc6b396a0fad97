import pytest

from nibble.tasks.mario.language import parse, spell


@pytest.mark.parametrize(
    ("text", "moves", "may_grow"),
    [
        ("", "", True),
        ("1:run 2:hop 3:leap", "run hop leap", True),
        ("1:run2:hop", "run hop", True),
        ("\n 1:run\t2:hop ", "run hop", True),
        ("1:run 2", "run", True),
        ("1:run 2:le", "run", True),
        ("1:run 2:le ", "run", False),
        ("1:running", "run", False),
        ("1:run 3:hop", "run", False),
        ("1:run 1:run", "run", False),
        ("01:run", "", False),
        ("1: run", "", False),
        ("1:RUN", "", False),
        ("\N{ARABIC-INDIC DIGIT ONE}:run", "", False),
        pytest.param("1:run " + "2" * 10_000 + ":hop", "run", False, id="huge number"),
    ],
)
def test_a_plan_is_the_legal_moves_that_a_text_starts_with(text, moves, may_grow):
    assert parse(text) == (tuple(moves.split()), may_grow)


def test_a_plan_stops_at_48_moves():
    assert parse(spell(["hop"] * 60)) == (("hop",) * 48, False)
