"""The scheduler and the pages with no model: a slot holds the prefix that was written to it."""

import random
from itertools import product

import pytest

from nibble.sampling import Sampling
from nibble.sampling.engine.pages import PAGE, Pages, pages_to_finish
from nibble.sampling.engine.scheduler import Progress, Request, Scheduler
from nibble.sampling.engine.sizes import states_to_sample
from nibble.sampling.engine.states import FEWEST_STATES, NO_STATE, States
from nibble.sampling.engine.windows import Window, WindowPages


class Machine:
    """Runs batches as the runner does, and checks that each row sees its own sequence and nothing else."""

    def __init__(self, pages, batch_slots, rows, looks_ahead=False, states=0, pool=None):
        self.recent, self.recent_tables = {}, {}
        self.scheduler = Scheduler(
            pool or Pages(pages), batch_slots, rows, States(states) if states else None
        )
        self.looks_ahead, self.states = looks_ahead, {NO_STATE: ()}
        self.cache, self.tables, self.batches, self.unseen, self.last = {}, {}, [], [], []

    def submit(self, tokens, max_tokens, seed=0, stops=()):
        progress = Progress(Request(tokens, Sampling(max_tokens, frozenset(stops)), seed), 0)
        self.scheduler.waiting.append(progress)
        return progress

    def step(self):
        self.batches.append(batch := self.scheduler.schedule())
        self.tables.update({batch_slot: list(slots) for batch_slot, slots in batch.found})
        rows = [
            (prefill.batch_slot, prefill.start + n, slot, token)
            for prefill in batch.prefills
            for n, (slot, token) in enumerate(zip(prefill.slots, prefill.tokens, strict=True))
        ]
        rows += [(*d[1:4], d.token if d.token >= 0 else self.last[-1 - d.token]) for d in batch.decodes]
        assert len(rows) == batch.rows <= self.scheduler.most_rows
        assert len({slot for _, _, slot, _ in rows}) == len(rows)
        for batch_slot, position, slot, token in rows:
            assert 0 < slot <= self.scheduler.pages.count * PAGE
            table = self.tables[batch_slot] = [*self.tables.get(batch_slot, [])[:position], slot]
            assert len(table) == position + 1
            self.cache[slot] = (*(self.cache[table[-2]] if position else ()), token)
        if self.scheduler.states:
            self.move_states(batch, rows)
        if isinstance(self.scheduler.pages, WindowPages):
            self.move_windows(batch, rows)
        self.last = []
        for decode in batch.decodes:
            seen = self.cache[decode.slot]
            assert [self.cache[slot] for slot in self.tables[decode.batch_slot]] == [
                seen[: n + 1] for n in range(len(seen))
            ]
            self.last.append(next_token(seen, decode.progress.request.seed))
        sampled = list(zip(batch.decodes, self.last, strict=True))
        if self.looks_ahead:
            sampled, self.unseen = self.unseen, sampled
        for (progress, *_), token in sampled:
            if not progress.done:
                progress.tokens.append(token)
                progress.rollout.tokens.append(token)
                sampling = progress.request.sampling
                if token in sampling.stop_tokens or len(progress.rollout.tokens) == sampling.max_tokens:
                    self.scheduler.finish(progress)

    def move_states(self, batch, rows):
        """A state holds the tokens that went into it. Sequences may run in any order, or all at once."""
        assert len(batch.states) == len(batch.decodes) + len(batch.prefills)
        for batch_slot, (source, target) in batch.states.items():
            assert 0 <= target < self.scheduler.states.count
            assert not any(target in slots for other, slots in batch.states.items() if other != batch_slot)
            own = [(slot, token) for at, _, slot, token in rows if at == batch_slot]
            self.states[target] = (*self.states[source], *(token for _, token in own))
            assert self.states[target] == self.cache[own[-1][0]]

    def move_windows(self, batch, rows):
        """All rows are written before any attends, and then each must find its whole window."""
        pool, slots = (
            self.scheduler.pages,
            {batch_slot: iter(own) for batch_slot, own in batch.window_slots.items()},
        )
        for batch_slot, start, found in batch.found_windows:
            self.recent_tables[batch_slot] = dict(enumerate(found, start))
        for batch_slot, position, slot, _ in rows:
            twin = self.recent_tables.setdefault(batch_slot, {})[position] = next(slots[batch_slot])
            assert 0 < twin <= pool.twin_count * PAGE
            self.recent[twin] = self.cache[slot]
        for batch_slot, position, _, _ in rows:
            for seen in range(max(position + 1 - pool.window.tokens, 0), position + 1):
                assert (
                    self.recent[self.recent_tables[batch_slot][seen]]
                    == self.cache[self.tables[batch_slot][seen]]
                )

    def finish(self, *requests):
        while not all(progress.done for progress in requests):
            self.step()
            assert len(self.batches) < 20_000


def next_token(seen, seed):
    return hash((seen, seed)) % 11


def alone(request):
    tokens = []
    while len(tokens) < request.sampling.max_tokens and not request.sampling.stop_tokens & set(tokens):
        tokens.append(next_token((*request.tokens, *tokens), request.seed))
    return tokens


def with_window(tokens, rows, pages, twins):
    """`twins` gives their number, from the window's sizes."""
    window = Window(frozenset({(0, "keys")}), tokens, 1, rows)
    return WindowPages(pages, twins(window), window)


@pytest.mark.parametrize(
    ("looks_ahead", "recurrent", "slides"),
    [*product([False, True], [False, True], [False]), (True, False, True), (False, True, True)],
)
def test_under_any_pressure_each_sequence_gets_what_it_would_alone_and_nothing_leaks(
    looks_ahead, recurrent, slides
):
    preemptions = 0
    for seed in range(50 if slides else 200):
        chance = random.Random(seed)
        batch_slots, pages = chance.randint(1, 6), pages_to_finish(100) + chance.choice([0, 1, 4, 40])
        states = FEWEST_STATES + chance.choice([0, 1, 4, 30]) if recurrent else 0
        rows, pool = batch_slots + chance.choice([0, 3, 40]), None
        if slides:
            pool = with_window(
                chance.choice([1, 5, 17, 40]),
                rows,
                pages,
                lambda window: window.fewest(pages_to_finish(100)) + chance.choice([0, 1, 8]),  # noqa: B023
            )
        machine, requests = Machine(pages, batch_slots, rows, looks_ahead, states, pool), []
        for _ in range(14):
            earlier = chance.choice(requests) if requests and chance.random() < 0.7 else None
            start = chance.choice([earlier.request.tokens, earlier.tokens])[:70] if earlier else [1]
            prompt = [*start, *chance.choices(range(3), k=chance.choice([0, 0, 1, 5, 16, 20]))]
            stops = chance.choice([(), (0,)])
            requests.append(
                machine.submit(prompt, chance.randint(1, 101 - len(prompt)), chance.randrange(3), stops)
            )
            for _ in range(chance.choice([0, 0, 2, 30])):
                machine.step()
        machine.finish(*requests)
        assert [p.rollout.tokens for p in requests] == [alone(p.request) for p in requests], seed
        assert machine.scheduler.pages.available == pages
        assert not slides or pool.available_twins == pool.twin_count
        assert not machine.scheduler.running and not machine.scheduler.waiting
        if recurrent:
            machine.step()
            assert machine.scheduler.states.available == states
        preemptions += machine.scheduler.preemptions
    assert preemptions > (25 if slides else 100)


def test_a_groups_prompt_is_computed_and_stored_once_even_if_its_members_come_later():
    machine, prompt = Machine(pages=3 + 2 * 1 + 2, batch_slots=2, rows=64), list(range(41))
    machine.finish(*(machine.submit(prompt, 5, seed) for seed in range(6)))
    assert sum(len(prefill.tokens) for batch in machine.batches for prefill in batch.prefills) == 40
    assert [len(batch.decodes) for batch in machine.batches] == [2] * 15


def test_a_later_turn_computes_only_what_it_adds():
    machine = Machine(pages=20, batch_slots=2, rows=64)
    machine.finish(first := machine.submit(list(range(21)), 30))
    machine.batches.clear()
    machine.finish(machine.submit([*first.tokens, 7, 8, 9], 1))
    assert [batch.rows for batch in machine.batches] == [1 + 3]  # The answer's last token was never computed.


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_waiting_sequence_takes_the_seat_of_a_finished_one_at_once(looks_ahead):
    machine = Machine(pages=20, batch_slots=2, rows=64, looks_ahead=looks_ahead)
    machine.finish(*(machine.submit([n], length) for n, length in enumerate([9, 2, 3, 4])))
    assert [len(batch.decodes) for batch in machine.batches][:9] == [2] * 9


def rows_read(machine):
    return sum(len(prefill.tokens) for batch in machine.batches for prefill in batch.prefills)


@pytest.mark.parametrize("batch_slots", [2, 6])
def test_a_group_goes_on_from_one_state_at_its_prompts_end(batch_slots):
    machine = Machine(pages=40, batch_slots=batch_slots, rows=32, states=states_to_sample(6, batch_slots))
    machine.finish(*(machine.submit([group] * 41, 5, seed) for group in range(3) for seed in range(6)))
    assert rows_read(machine) == 3 * 40
    assert max(len(batch.decodes) for batch in machine.batches) == batch_slots


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_many_later_turns_at_once_all_go_on_from_the_states_that_their_answers_left(looks_ahead):
    machine = Machine(
        pages=400, batch_slots=16, rows=512, looks_ahead=looks_ahead, states=states_to_sample(16, 16)
    )
    turns = [machine.submit(list(range(21)), 9, seed) for seed in range(16)]
    for _ in range(3):
        machine.finish(*turns)
        machine.batches.clear()
        turns = [machine.submit([*turn.tokens, 7, 8, 9], 9, turn.request.seed) for turn in turns]
        machine.finish(*turns)
        assert rows_read(machine) == 16 * 3


def test_a_preempted_sequence_goes_on_from_its_state_if_its_pages_are_still_there():
    machine = Machine(pages=3, batch_slots=2, rows=64, states=8)
    machine.finish(machine.submit([1], 20), machine.submit([2], 20))
    assert machine.scheduler.preemptions and not rows_read(machine)


def test_long_turns_of_many_episodes_fit_their_windows_and_compute_only_what_they_add():
    pool = with_window(32, 64, 400, lambda window: window.wanted(400, 4, 4))
    machine = Machine(400, batch_slots=4, rows=64, pool=pool)
    turns = [machine.submit(list(range(150)), 40 + 30 * seed, seed) for seed in range(4)]
    machine.finish(*turns)
    assert rows_read(machine) == 149
    for _ in range(2):
        machine.batches.clear()
        turns = [machine.submit([*t.tokens, 7, 8, 9], t.request.sampling.max_tokens, 0) for t in turns]
        machine.finish(*turns)
        assert rows_read(machine) == 4 * 3
    assert not machine.scheduler.preemptions
    assert pool.twin_count * PAGE < sum(len(turn.tokens) for turn in turns) / 3


def test_a_prompt_whose_window_is_gone_is_computed_again_once_for_its_whole_group():
    pool = with_window(32, 512, 400, lambda window: 20)
    machine, prompt = Machine(400, batch_slots=4, rows=512, pool=pool), list(range(100))
    machine.finish(machine.submit(prompt, 400))
    machine.batches.clear()
    machine.finish(*(machine.submit(prompt, 5, seed) for seed in range(4)))
    assert rows_read(machine) == 99


@pytest.mark.parametrize("change", ["nothing", "other tokens", "fewer tokens", "evicted"])
def test_a_search_goes_on_from_an_earlier_result_only_while_that_holds(change):
    pages, tokens = Pages(5), list(range(70))
    first = pages.holding([])
    first.grow(40)
    first.release(tokens)
    later = pages.holding(earlier := pages.find(tokens))
    later.grow(30)
    later.release(tokens)
    if change == "evicted":
        pages.holding([]).grow(3 * PAGE)
    asked = {"other tokens": [*tokens[:20], 0, *tokens[21:]], "fewer tokens": tokens[:35]}.get(change, tokens)
    found = pages.find(asked, earlier)
    assert found == pages.find(asked)
    assert len(found) == {"nothing": 5, "other tokens": 1, "fewer tokens": 2, "evicted": 2}[change]
