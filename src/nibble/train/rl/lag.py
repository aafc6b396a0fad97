"""`max_lag=1`: the next step's first round is made during this step's update, by the weights before it.

It is over when the step is, and waits among the run's counters. So a saved state holds it, and a resumed run
goes on exactly as one that never stopped. Answers wait for their step to be scored. Episodes are scored at
once, while their environments are there. Uniform groups are refilled in their own step.
"""

import base64
import json
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from nibble.sampling import Rollout
from nibble.tasks import Dropped, Score
from nibble.train.rl.groups import Ahead, Collector
from nibble.train.rl.trajectory import Group, Judged, Trajectory, Turn

Fields = dict[str, Any]
Stored = list[list[Fields] | Fields]
"""As JSON: groups of rollouts, or groups of episodes."""


def sample_ahead(collector: Collector, groups_so_far: int) -> Callable[[], Stored | None]:
    """Starts the round. The function that it returns waits, and gives None if the round failed."""
    wait = collector.start_sampling(groups_so_far)

    def finish() -> Stored | None:
        if (groups := wait()) is None:
            return None
        return [_store_episodes(x) if isinstance(x, Judged) else list(map(_store, x)) for x in groups]

    return finish


def restore(stored: Stored | None) -> Ahead | None:
    if stored is None:
        return None
    return [_restore_episodes(x) if isinstance(x, dict) else list(map(_restore, x)) for x in stored]


def mean_lag(groups: Sequence[Group], version: int) -> float:
    return fmean([version - rollout.version for group in groups for rollout in group.rollouts] or [0])


def _store(rollout: Rollout) -> Fields:
    if (routes := rollout.routes) is None:
        return dict(vars(rollout))
    encoded = base64.b64encode(routes.astype("u1" if routes.itemsize == 1 else "<i2").tobytes()).decode()
    return vars(rollout) | {"routes": [list(routes.shape), encoded]}


def _restore(fields: Fields) -> Rollout:
    rollout = Rollout(**fields)
    if fields["routes"]:
        shape, encoded = fields["routes"]
        stored = base64.b64decode(encoded)
        rollout.routes = np.frombuffer(stored, "u1" if len(stored) == math.prod(shape) else "<i2").reshape(
            shape
        )
    return rollout


def _store_episodes(group: Judged) -> Fields:
    def of_turn(turn: Turn) -> Fields:
        # A user's message may hold anything beside its text. By now it is only shown.
        seen = json.loads(json.dumps(list(map(dict, turn.seen)), skipkeys=True, default=str))
        return vars(turn) | {"seen": seen, "context": list(turn.context), "rollout": _store(turn.rollout)}

    def of_episode(episode: Trajectory) -> Fields:
        score = vars(episode.score) | {"metrics": dict(episode.score.metrics)}
        return {"turns": list(map(of_turn, episode.turns)), "score": score, "cut_by": episode.cut_by}

    return {"episodes": list(map(of_episode, group.trajectories)), "dropped": list(map(vars, group.dropped))}


def _restore_episodes(fields: Fields) -> Judged:
    def of_episode(episode: Fields) -> Trajectory:
        turns = [Turn(**turn | {"rollout": _restore(turn["rollout"])}) for turn in episode["turns"]]
        return Trajectory(turns, Score(**episode["score"]), episode["cut_by"])

    return Judged(list(map(of_episode, fields["episodes"])), [Dropped(**each) for each in fields["dropped"]])
