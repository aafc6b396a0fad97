"""Evaluation scores a sample alone, and a reward that takes a deviation needs a whole group."""

from collections.abc import Callable, Sequence

from nibble.train.rl.trajectory import Group

FEWEST_TO_SUSPECT, PROBES = 8, 2

AmongOthers = Callable[[Sequence[int]], list[Group]]
"""Scores the lone samples at these places again, each as the first of a full group."""


def with_company(lone: list[Group], among_others: AmongOthers) -> list[Group]:
    """Such a reward either fails on one sample, or gives all of them one value, as NumPy's deviation does.

    So may a reward that needs no group. A few samples tell the two apart.
    """
    places = [n for n, group in enumerate(lone) if group.dropped and group.dropped[0].by_reward]
    rewards = [score.reward for group in lone for score in group.scores]
    if not places and len(rewards) == len(lone) >= FEWEST_TO_SUSPECT and len(set(rewards)) == 1:
        probed = [score.reward for group in among_others(range(PROBES)) for score in group.scores[:1]]
        places = list(range(len(lone))) if set(probed) - set(rewards) else []
    firsts = {
        place: Group(group.prompt, group.trajectories[:1], () if group.trajectories else group.dropped[:1])
        for place, group in zip(places, among_others(places) if places else (), strict=True)
    }
    return [firsts.get(place, group) for place, group in enumerate(lone)]
