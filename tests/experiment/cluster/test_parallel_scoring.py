from concurrent.futures import ThreadPoolExecutor
from random import Random
from threading import Barrier

from nibble.tasks.mario import MarioTask, task
from nibble.tasks.mario.fast import FastEngine
from nibble.tasks.mario.language import MOVES, spell


def with_threads(count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(count))
    return MarioTask()


def test_threads_give_the_scores_of_one_thread_even_as_the_cache_overflows(monkeypatch):
    random = Random(0)
    texts = ["", "junk", *(spell(random.choices(list(MOVES), k=10)) for _ in range(24))]
    alone = with_threads(1, monkeypatch)
    monkeypatch.setattr(task, "CACHE_BYTES", 20_000)
    shared, [prompt] = with_threads(4, monkeypatch), alone.prompts
    assert shared.score(prompt, texts) == alone.score(prompt, texts)
    with ThreadPoolExecutor(4) as pool:
        over = list(pool.map(lambda text: shared.is_over(prompt, text), texts))
    assert over == [alone.is_over(prompt, text) for text in texts]


def test_plans_are_in_their_own_emulators_at_the_same_time(monkeypatch):
    mario, meeting, engines, advance = with_threads(3, monkeypatch), Barrier(3), set(), FastEngine.advance

    def meet_and_advance(engine, *arguments):
        engines.add(engine)
        meeting.wait(timeout=60)
        return advance(engine, *arguments)

    monkeypatch.setattr(FastEngine, "advance", meet_and_advance)
    mario.score(mario.prompts[0], [spell([move]) for move in MOVES])
    assert len(engines) == 3
