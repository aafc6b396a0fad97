import gc
import tracemalloc
from random import Random

import pytest
from gym_super_mario_bros import SuperMarioBrosEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.errors import Refusal
from nibble.tasks import Prompt, Score
from nibble.tasks.mario import MarioTask
from nibble.tasks.mario.episodes import Attempts
from nibble.tasks.mario.fast import FastEngine
from nibble.tasks.mario.language import MOVES, spell

plans = st.lists(st.sampled_from(list(MOVES)), max_size=12).map(spell)
junk = st.text(st.characters(), max_size=8) | st.text("0123456789: runhopleap\n", max_size=8)


def replay_in_gym(plan):
    """Shares no code with nibble's own use of the environment."""
    bits = {"right": 128, "B": 2, "A": 1}
    env = SuperMarioBrosEnv(target=(1, 1))
    env.reset()
    furthest = 0
    for buttons in (sum(bits[name] for name in names) for names, n in plan["inputs"] for _ in range(n)):
        _, _, ended, _, info = env.step(buttons)
        furthest = max(furthest, info["x_pos"])
        if ended:
            break
    return furthest, info["flag_get"]


def test_each_level_has_one_prompt():
    assert MarioTask(["2-1", "1-1", "2-1"], prompt="{go} {level}!").prompts == (
        Prompt("2-1", ({"role": "user", "content": "{go} 2-1!"},)),
        Prompt("1-1", ({"role": "user", "content": "{go} 1-1!"},)),
    )


@pytest.mark.parametrize(
    "settings", [{"levels": ["9-1"]}, {"levels": []}, {"levels": "1-1"}, {"engine": "x"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(Refusal):
        MarioTask(**settings)


def test_a_win_is_solved_and_its_plan_file_wins_in_gym(task, prompt, winning_moves):
    text = spell(winning_moves)
    assert task.score(prompt, [text + " and so on"]) == [Score(3161, True, text, {"clear_rate": 1})]
    assert replay_in_gym(task.plan_file(prompt, text)) == (3161, True)


@pytest.mark.parametrize("text", ["1:run", "1:hop2:leap 3:ru", spell(["run"] * 48)])
def test_a_plan_file_reaches_the_scored_x_in_gym(task, prompt, text):
    (score,) = task.score(prompt, [text])
    assert replay_in_gym(task.plan_file(prompt, text)) == (score.reward, False)


def test_moves_after_a_death_are_not_part_of_the_plan(task, prompt):
    (score,) = task.score(prompt, [spell(["run"] * 48)])
    played = score.plan.count("run")
    assert 250 < score.reward < 350  # The first Goomba.
    assert task.is_over(prompt, score.plan)
    assert not task.is_over(prompt, spell(["run"] * (played - 1)) + f" {played}:ru")


def test_two_moves_with_no_progress_end_an_episode(task, prompt, winning_moves):
    (score,) = task.score(prompt, [spell([*winning_moves[:4], *["run"] * 20])])
    moves = [word.partition(":")[2] for word in score.plan.split()]
    rewards = [task.score(prompt, [spell(moves[:-back])])[0].reward for back in (3, 2, 1)]
    assert not task.episodes(prompt).play(moves).position.outcome.ended
    assert rewards[0] < rewards[1] == rewards[2] == score.reward
    assert task.is_over(prompt, score.plan)
    assert not task.is_over(prompt, spell(moves[:-1]))


def test_both_engines_give_the_same_scores(task, prompt):
    random = Random(0)
    texts = ["", "junk", *(spell(random.choices(list(MOVES), k=8)) for _ in range(3))]
    assert MarioTask(engine="nes-py").score(prompt, texts) == task.score(prompt, texts)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(plans, junk, junk)
def test_any_text_has_a_score_that_is_final_once_it_is_over(task, prompt, plan, before, after):
    for text in (plan + after, before + plan + after):
        prefixes = [text[:end] for end in range(len(text) + 1)]
        over = [task.is_over(prompt, prefix) for prefix in prefixes]
        scores = task.score(prompt, prefixes)
        assert over == sorted(over)
        assert all(score == scores[-1] for score, ended in zip(scores, over, strict=True) if ended)


@pytest.mark.parametrize("piece", ["9", " ", "\ud800", "\0"], ids=ascii)
def test_a_huge_text_scores_the_start(task, prompt, piece):
    assert task.score(prompt, [piece * 1_000_000]) == [Score(40, False, "", {"clear_rate": 0})]
    assert task.is_over(prompt, piece * 1_000_000) == (piece != " ")


def test_a_full_cache_stays_in_its_budget_and_changes_no_result():
    random = Random(0)
    engine = FastEngine("1-1")
    samples = [random.choices(list(MOVES), k=10) for _ in range(60)]
    expected = [Attempts(engine, cache_bytes=0).play(moves).position.outcome for moves in samples]
    small = Attempts(engine, cache_bytes=100_000)
    tracemalloc.start()
    same = [small.play(moves).position.outcome for moves in samples] == expected
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert same
    assert 50_000 < held < 100_000
