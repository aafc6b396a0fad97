"""How large a step and the cache are. The engine and the planner both go by these figures."""

import math
from collections.abc import Sequence

from nibble.model.architecture import Architecture
from nibble.ops.attend.sizes import ROWS_TO_SCORE
from nibble.sampling.engine.pages import PAGE, pages_for
from nibble.sampling.engine.states import FEWEST_STATES

FEWEST_ROWS = 16
ROWS_TO_READ_PROMPTS = 512
MOST_ROWS = 8192
"""Of a step on a GPU, if there is memory for them. With offloaded experts, it is a wave of the trainer's."""
MOST_ROWS_IN_A_GRAPH, GRAPH_BYTES = 4096, 2**29
SHORTEST_TABLE = 64


def rows_a_step(batch_slots: int) -> int:
    """The most on a CPU, and on a GPU that has no memory to spare."""
    return max(batch_slots, ROWS_TO_READ_PROMPTS)


def rows_in_a_graph(
    architecture: Architecture, batch_slots: int, longest: int, value_bytes: int, replicas: int
) -> int:
    """Graphs keep their memory through the update. A larger step hides the host's work, and needs none.

    So many `replicas` gather their rows for the experts.
    """
    rows, row = (
        padded_rows(rows_a_step(batch_slots)),
        replicas * row_bytes(architecture, longest, value_bytes),
    )
    while 2 * rows <= MOST_ROWS_IN_A_GRAPH and rows_of_all_graphs(2 * rows, batch_slots) * row <= GRAPH_BYTES:
        rows *= 2
    return rows


def rows_of_all_graphs(rows: int, batch_slots: int) -> int:
    """Whose memory they may keep. A large one cannot use that of the one of half its size."""
    return rows + max(rows - padded_rows(rows_a_step(batch_slots)), 0)


def padded_rows(rows: int) -> int:
    """One of the few sizes that graphs are captured for."""
    return max(1 << (rows - 1).bit_length(), FEWEST_ROWS)


def padded_length(tokens: int) -> int:
    """The width of the table of slots. A wider one needs new graphs."""
    return max(1 << (tokens - 1).bit_length(), SHORTEST_TABLE)


def page_bytes(architecture: Architecture, tp: int, longest: int, value_bytes: int, fp8: bool = False) -> int:
    return PAGE * sum(
        layout.token_bytes(value_bytes) for layout in architecture.cache(tp, longest, fp8).values()
    )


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
    """A step's temporaries, which are the logits, or with many rows a layer's."""
    logits = decodes * architecture.vocabulary * 3 * 4
    scores = min(rows, ROWS_TO_SCORE) * max(part.scoring_bytes(longest) for part in architecture.kinds)
    return max(logits, rows * row_bytes(architecture, longest, value_bytes) + scores)


def row_bytes(architecture: Architecture, longest: int, value_bytes: int) -> int:
    """The temporaries of one row: the residual stream, and the hungriest part of a layer."""
    state, topk = architecture.hidden * value_bytes, architecture.experts.topk if architecture.experts else 1
    parts = (part.sampling_bytes(longest) for part in architecture.kinds)
    return 4 * architecture.copies * state + max(2 * topk * state, *parts)
