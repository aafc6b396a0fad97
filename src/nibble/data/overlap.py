"""The warning that rows given for evaluation are trained on too."""

from typing import Any

import numpy as np

from nibble.data.shelf import Shelf
from nibble.data.sources import Source
from nibble.system.progress import common_notice


def warn_of_overlap(shelf: Shelf[Any], eval_data: Source | None) -> None:
    if eval_data:
        keys_N, given_N = shelf.keys, shelf.held_out
        if shared := np.isin(keys_N[given_N], keys_N[~given_N]).sum():
            common_notice(
                f"Warning: {shared} of the {given_N.sum()} rows of {eval_data} are also trained on."
            )
