"""How large a step and the cache are. The engine and the planner both go by these figures."""

import math
from collections.abc import Sequence

from nibble.model.architecture import Architecture
from nibble.sampling.engine.pages import PAGE, pages_for
from nibble.sampling.engine.states import FEWEST_STATES

FEWEST_ROWS = 16
ROWS_TO_READ_PROMPTS = 512
SHORTEST_TABLE = 64


def rows_a_step(batch_slots: int) -> int:
    return max(batch_slots, ROWS_TO_READ_PROMPTS)


def padded_rows(rows: int) -> int:
    """One of the few sizes that graphs are captured for."""
    return max(1 << (rows - 1).bit_length(), FEWEST_ROWS)


def padded_length(tokens: int) -> int:
    """The width of the table of slots. A wider one needs new graphs."""
    return max(1 << (tokens - 1).bit_length(), SHORTEST_TABLE)


def page_bytes(architecture: Architecture, tp: int, longest: int, value_bytes: int) -> int:
    return PAGE * value_bytes * sum(layout.width for layout in architecture.cache(tp, longest).values())


def state_bytes(architecture: Architecture, tp: int) -> int:
    """Of one sequence's recurrent state. Most models have none."""
    return 4 * sum(map(math.prod, architecture.state(tp).values()))


def states_to_sample(samples: int, batch_slots: int) -> int:
    """One for each that decodes, and some for the prompts that are being read or shared."""
    running = min(samples, batch_slots)
    return running + running // 4 + FEWEST_STATES


def states_that_fit(room: float, wanted: int, state: int, pages_bytes: int, fewest_pages_bytes: int) -> int:
    """If `room` is short, pages and states go short alike. `state` is the bytes of one."""
    share = min(room / (pages_bytes + wanted * state), 1)
    return max(int(min(share * wanted, (room - fewest_pages_bytes) // state)), FEWEST_STATES)


def pages_to_sample(prompt_lengths: Sequence[int], samples: int, max_tokens: int, batch_slots: int) -> int:
    """So that nobody waits for a page. `prompt_lengths` are of the distinct prompts."""
    running = min(samples, batch_slots)
    prompts = sum(pages_for(length) + 1 for length in sorted(prompt_lengths, reverse=True)[:running])
    return prompts + running * (pages_for(max_tokens) + 1)


def working_bytes(architecture: Architecture, rows: int, decodes: int, longest: int, value_bytes: int) -> int:
    """A step's temporaries, of which the logits are the most."""
    experts, parts = architecture.experts, architecture.kinds
    logits = decodes * architecture.vocabulary * 3 * 4
    states = 4 * architecture.copies + 2 * (experts.topk if experts else 1)
    layer = rows * architecture.hidden * value_bytes * states
    return max(logits, layer + rows * max(part.sampling_bytes(longest) for part in parts))
