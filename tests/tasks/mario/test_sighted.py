import json
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nibble.cli import app
from nibble.errors import Refusal
from nibble.tasks.mario.plans import read_plan
from nibble.tasks.mario.sighted import SightedMario
from nibble.tasks.mario.sighted.demos import form_chats
from nibble.tasks.mario.sighted.replay import play_buttons, play_moves
from nibble.tasks.mario.sighted.sight import FIELDS, describe
from nibble.tasks.mario.sighted.starts import MOST_UNSEEN, training_start, unseen_start

ROOT = Path(__file__).parents[3]
WORDS = {f"{field}:{value}" for field, values in FIELDS.items() for value in values}


def scene(picture, x, enemies=()):
    """RAM with Mario at a full run on the ground. The picture's bottom left is in his column."""
    ram = bytearray(0x800)
    ram[0x6D], ram[0x86], ram[0xCE], ram[0x57] = *divmod(x, 256), 176, 48
    for row, line in enumerate(picture, start=13 - len(picture)):
        for column, sign in enumerate(line, start=x // 16):
            ram[0x500 + column // 16 % 2 * 208 + row * 16 + column % 16] = {"#": 0x54, "o": 0xC2, ".": 0}[
                sign
            ]
    for slot, (kind, state, ahead, y) in enumerate(enemies):
        ram[0x0F + slot], ram[0x16 + slot], ram[0x1E + slot], ram[0xCF + slot] = 1, kind, state, y
        ram[0x6E + slot], ram[0x87 + slot] = divmod(x + ahead, 256)
    return bytes(ram)


@pytest.mark.parametrize("x", [32, 208, 464])  # The last two straddle the game's two screens of tiles.
def test_a_drawn_scene_is_put_into_words(x):
    picture = [
        "..#.......",
        "..........",
        "........#.",
        ".o......#.",
        "####..####",
        "####..####",
    ]
    goomba, koopa, flag = 6, 0, 0x30
    enemies = [(koopa, 0, 130, 152), (goomba, 4, 8, 184), (goomba, 0, 40, 184), (goomba, 0, -20, 184)]
    words = describe(scene(picture, x, [*enemies, (flag, 0, 16, 184)]))
    assert words == "speed:3 wall:7 height:2 edge:3 pit:3 roof:1 enemy:2 next:8up"


def test_running_meets_the_enemy_that_was_seen_and_loses():
    game = SightedMario()
    seen, rewards, is_over = [game.reset(seed=0)[0]], [], False
    while not is_over:
        words, reward, is_over, _, info = game.step("run")
        seen, rewards = [*seen, words], [*rewards, reward]
    distances = [int(tiles) for words in seen if (tiles := words.split()[6].removeprefix("enemy:")) != "-"]
    assert distances == sorted(distances, reverse=True)
    assert distances[0] >= 7
    assert distances[-1] == 0
    assert (game.outcome.dead, info["solved"], rewards[-1], any(rewards[:-1])) == (True, False, -1, False)


@pytest.mark.parametrize("text", ["", "run hop", "Run", "fly"])
def test_text_that_is_no_move_loses_and_plays_nothing(text):
    game = SightedMario()
    game.reset(seed=1)
    before = game.outcome
    assert game.step(text)[1:3] == (-1.3, True)
    assert game.outcome == before


def test_four_moves_against_a_pipe_end_the_game():
    games = (play_moves({"unseen": n}, ["hop"] * 100) for n in range(20))
    stuck = next(game.outcome for game in games if not game.outcome.dead)
    assert stuck.x < 1000
    assert stuck.frames < 700


def test_nes_py_plays_a_games_buttons_to_the_same_end(referee):
    for number in range(2):
        game = play_moves({"unseen": number}, ["leap", "run", "hop"] * 4)
        outcome = referee.advance(referee.start, game.plan.inputs).outcome
        assert (outcome.x, outcome.flag) == (game.outcome.x, game.outcome.flag)


@pytest.mark.parametrize("level", ["1-1", "1-3", "1-4", "2-2"])  # Ground, trees, a castle, and water.
def test_every_game_begins_alive_and_is_told_in_known_words(level):
    for seed in range(12):
        game = SightedMario()
        seen = game.reset(seed=seed, options={"level": level})[0].split()
        assert not game.outcome.ended
        for move in ("hop", "leap", "run"):
            seen += game.step(f" {move}\n")[0].split()
        assert set(seen) <= WORDS


def test_a_seed_fixes_the_start_and_training_never_draws_an_unseen_one():
    unseen = {unseen_start(number)[1:] for number in range(MOST_UNSEEN)}
    drawn = {training_start(seed)[1:] for seed in range(20_000)}
    assert (len(unseen), len(drawn), unseen & drawn) == (230, 48 * 24 - 230, set())
    assert training_start(5) == training_start(5)


@pytest.mark.parametrize("file", ["workflow/plans/blind.json", "results/reference/laptop/final_plan.json"])
def test_a_blind_plan_wins_only_from_its_own_start(task, prompt, file):
    plan = read_plan(ROOT / file)
    engine = task._engines[prompt.name]
    assert engine.advance(engine.start, plan.inputs).outcome.flag
    assert sum(play_buttons({"unseen": n}, plan.inputs).outcome.flag for n in range(40)) < 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"lvl": "1-2"}, "not 'lvl'"), ({"level": "9-1"}, "unknown level"), ({"unseen": 230}, "from 0 to 229")],
)
def test_a_wrong_row_is_refused(row, cause):
    with pytest.raises(Refusal, match=cause):
        SightedMario().reset(seed=0, options=row)


def test_pretraining_has_every_word_and_no_move_is_favoured_after_any():
    turns = [chat["messages"] for chat in form_chats(40_000, 0) if len(chat["messages"]) == 2]
    counts = Counter((word, move["content"]) for sight, move in turns for word in sight["content"].split())
    assert {word for word, _ in counts} == WORDS
    for word in WORDS:
        after = [counts[word, move] for move in ("run", "hop", "leap")]
        assert max(after) - sum(after) / 3 < 4 * (sum(after) * 2 / 9) ** 0.5


def test_demos_replaces_its_own_chats_and_no_others(tmp_path):
    command = ["demos", "--kind", "sighted", "--count", "50", "--out", str(out := tmp_path / "chats.jsonl")]
    assert [CliRunner().invoke(app, command).exit_code for _ in range(2)] == [0, 0]
    assert len(out.read_text().splitlines()) == 50
    out.write_text(mine := json.dumps({"messages": [{"role": "user", "content": "speed:1"}]}) + "\n")
    assert "in the way" in str(CliRunner().invoke(app, command).exception)
    assert out.read_text() == mine
