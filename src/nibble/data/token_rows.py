"""Rows that are already tokens, with the masks by which other trainers leave some out of the loss."""

from typing import Any, NamedTuple

import numpy as np

from nibble.data.messages import read_list
from nibble.data.row import Row

IGNORED_LABEL = -100
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_TOKENS = ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)


class Tokens(NamedTuple):
    ids: list[int]
    trained: list[int]
    """1 for each token that the loss covers. The first has nothing to be predicted from."""


def read_tokens(row: Row) -> Tokens:
    ids_N = _numbers(row, "input_ids")
    if (ids_N < 0).any():
        raise row.refuse(f"input_ids has {ids_N.min()}, which is no token")
    given = {
        name: _numbers(row, name, len(ids_N))
        for name in BESIDE_TOKENS
        if name != "seq_lengths" and row.get(name) not in (None, "")
    }
    for name in given.keys() & {"attention_mask", *MASKS}:
        if (given[name] >> 1).any():
            raise row.refuse(f"{name} must hold only 0 and 1")
    kept_N = given.get("attention_mask", np.ones_like(ids_N)).astype(bool)
    restarts = (np.diff(given["position_ids"][kept_N]) < 0).any() if "position_ids" in given else False
    if restarts or len(read_list(row, "seq_lengths")) > 1:
        raise row.refuse("it holds several packed sequences; give each a row, and nibble packs them itself")
    trained_N = np.ones(len(ids_N), bool)
    if "labels" in given:
        trained_N = given["labels"] != IGNORED_LABEL
        if (given["labels"] != ids_N)[trained_N & kept_N].any():
            raise row.refuse(f"each of labels must be {IGNORED_LABEL} or the token in its place, not shifted")
    for name in given.keys() & set(MASKS):
        trained_N &= given[name].astype(bool)
    ids, trained = ids_N[kept_N].tolist(), trained_N[kept_N].astype(int).tolist()
    return Tokens(ids, [0, *trained[1:]][: len(ids)])


def _numbers(row: Row, column: str, count: int | None = None) -> np.ndarray:
    values: list[Any] = read_list(row, column)
    kinds = {int} if column in ("input_ids", "labels") else {int, bool, float}
    if not set(map(type, values)) <= kinds or not all(abs(n) < 2**31 and n % 1 == 0 for n in set(values)):
        raise row.refuse(f"{column} must be one list of whole numbers, not {values!r:.40}")
    if count is not None and len(values) != count:
        raise row.refuse(f"{column} has {len(values):,} values, and input_ids has {count:,}")
    return np.array(values, np.int64)
