import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

from nibble.cli import app
from nibble.errors import Refusal
from nibble.tasks.mario import MarioTask
from nibble.tasks.mario.engine import Position
from nibble.tasks.mario.fast import FastEngine
from nibble.tasks.mario.language import spell

WALK = {"level": "1-1", "inputs": [[["right"], 41], [[], 3], [["left", "A"], 7], [["down"], 0]]}


def nibble(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def play(*arguments):
    return json.loads(nibble("play", *arguments, "--json"))


@pytest.fixture
def walk(tmp_path):
    (tmp_path / "walk.json").write_text(json.dumps(WALK))
    return tmp_path / "walk.json"


@pytest.fixture
def win(tmp_path, task, prompt, winning_moves):
    (tmp_path / "win.json").write_text(json.dumps(task.plan_file(prompt, spell(winning_moves))))
    return tmp_path / "win.json"


@pytest.fixture(scope="module")
def game_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("game")
    nibble("mario-files", "--out", folder)
    return folder


@pytest.fixture
def without_nes_py(monkeypatch, game_folder, win):
    monkeypatch.setitem(sys.modules, "nes_py", None)
    monkeypatch.setitem(sys.modules, "gym_super_mario_bros", None)


def test_both_engines_print_and_write_the_same_verdict(walk, tmp_path):
    verdict = play(walk, "--out", tmp_path / "verdict.json")
    assert json.loads((tmp_path / "verdict.json").read_text()) == verdict
    assert verdict.items() >= {"format_version": 1, "engine": "fast", "flag": False, "frames": 51}.items()
    assert play(walk, "--engine", "nes-py") == verdict | {"engine": "nes-py"}


def test_nes_py_overrules_a_false_win(walk, monkeypatch):
    def false_win(self, position, inputs):
        return Position(position.state, position.outcome._replace(x=3161, flag=True))

    monkeypatch.setattr(FastEngine, "advance", false_win)
    assert play(walk) == play(walk, "--engine", "nes-py")


def test_the_gif_of_a_win_is_small_at_real_speed_and_ends_on_the_pole(win, tmp_path):
    verdict = play(win, "--gif", tmp_path / "win.gif")
    assert (verdict["x"], verdict["flag"], verdict["engine"]) == (3161, True, "nes-py")
    assert (tmp_path / "win.gif").stat().st_size < 1_500_000
    with Image.open(tmp_path / "win.gif") as gif:
        seconds = sum(picture.info["duration"] for picture in ImageSequence.Iterator(gif)) / 1000
        gif.seek(gif.n_frames - 1)
        red, green, blue = np.asarray(gif.convert("RGB"), int)[40:190].transpose(2, 0, 1)
    assert seconds == pytest.approx(verdict["frames"] / 50, rel=0.1)
    pole = ((green > 200) & (blue < 100)).sum(axis=0).argmax()
    marios_red = (red > 220) & (green < 80) & (blue < 40)
    assert marios_red[:, pole - 12 : pole + 12].sum() > 20


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_and_letter_case_do_not_matter(walk, tmp_path, encoding):
    text = json.dumps(WALK).replace("right", "RIGHT").replace('"A"', '"a"')
    (tmp_path / "other.json").write_text(text, encoding=encoding)
    assert play(tmp_path / "other.json") == play(walk)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not valid JSON"),
        (b"\x89PNG\xff", "not Unicode text"),
        pytest.param(b"[" * 100_000, "nested deeper than the limit", id="deep"),
        (b"[]", "a plan looks like"),
        (b'{"level": "9-1", "inputs": []}', "unknown level '9-1'"),
        (b'{"level": "1-1", "inputs": [["right", 3]]}', "input 1 must be buttons and frames"),
        (b'{"level": "1-1", "inputs": [[["ju\\nmp"], 3]]}', "unknown button"),
        (b'{"level": "1-1", "inputs": [[[], -1]]}', "whole number"),
        (b'{"level": "1-1", "inputs": [[[], NaN]]}', "whole number"),
        (b'{"level": "1-1", "inputs": [[[], true]]}', "whole number"),
        (b'{"level": "1-1", "inputs": [[[], 1e30]]}', "limit of 20,000 frames"),
    ],
)
def test_a_bad_plan_is_refused_in_one_line(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(Refusal, match=cause) as refusal:
        play(tmp_path / "plan.json")
    assert "\n" not in str(refusal.value)


def test_a_plan_is_not_overwritten_by_its_verdict(walk):
    with pytest.raises(Refusal, match="named twice"):
        play(walk, "--out", walk)
    assert json.loads(walk.read_text()) == WALK


@pytest.mark.parametrize("kind", ["sft", "opening", "pretraining"])
def test_demos_are_json_lines(tmp_path, kind):
    nibble("demos", "--out", tmp_path / "demos.jsonl", "--kind", kind, "--count", 3, "--level", "4-1")
    chats = [json.loads(line)["messages"] for line in (tmp_path / "demos.jsonl").read_text().splitlines()]
    assert [(user["content"], "partial" in answer) for user, answer in chats] == [
        ("Play 4-1.", kind != "pretraining")
    ] * 3


def test_a_folder_of_game_files_stands_in_for_nes_py(without_nes_py, game_folder, win, monkeypatch):
    monkeypatch.setenv("NIBBLE_MARIO", str(game_folder))
    assert "x = 3161 (fast; nes-py is not installed to confirm it)" in nibble("play", win)
    with pytest.raises(Refusal, match=r"pip install .*nes-py"):
        play(win, "--engine", "nes-py")
    with pytest.raises(Refusal, match="mario-files --level 2-1"):
        MarioTask(["2-1"])


def test_with_no_game_the_refusal_gives_both_remedies(without_nes_py):
    with pytest.raises(Refusal, match=r"pip install .*gym-super-mario-bros.*NIBBLE_MARIO"):
        MarioTask()


@pytest.mark.parametrize(
    ("name", "cause"), [("super-mario-bros.nes", "not the ROM"), ("start-1-1.json", "damaged")]
)
def test_a_damaged_game_file_is_refused(game_folder, tmp_path, monkeypatch, name, cause):
    folder = shutil.copytree(game_folder, tmp_path / "game")
    (folder / name).write_bytes((folder / name).read_bytes()[:1000])
    monkeypatch.setenv("NIBBLE_MARIO", str(folder))
    with pytest.raises(Refusal, match=cause):
        MarioTask()


def test_the_benchmark_counts_a_disagreement(tmp_path, monkeypatch):
    advance = FastEngine.advance

    def one_pixel_further(self, position, inputs):
        state, outcome = advance(self, position, inputs)
        return Position(state, outcome._replace(x=outcome.x + (self.start.state[0x75C] > 0)))

    monkeypatch.setattr(FastEngine, "advance", one_pixel_further)  # On 1-2, and not on 1-1.
    monkeypatch.setattr("nibble.bench.emulator.SEARCH_STEPS", 1)
    nibble("bench", "emulator", "--plans", 2, "--out", tmp_path / "bench.json")
    result = json.loads((tmp_path / "bench.json").read_text())
    assert (result["agree"], result["same_ram"]) == (1, 2)
    assert [plan["index"] for plan in result["disagreements"]] == [1]
