"""A peer of sampling: transformers' continuous batching, with paged attention, CUDA graphs and no LoRA."""

import math
import statistics
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig

from nibble.bench.steps import sampling, torch_flash
from nibble.bench.steps.workload import GROUP, PROMPT_TOKENS, Shape

PAGE = 256
"""Tokens to a page of its cache, by its default."""
BATCH_TOKENS = 2048


def sample(model: Any, shape: Shape, rows: int) -> tuple[float, str]:
    """Milliseconds a token, and the attention that it had.

    The time is the median between two tokens of a row, so it leaves out the prompts and capturing graphs.
    """
    is_lent = shape.setup.device == "cuda" and torch_flash.is_wanted(model)
    lent = torch_flash.lent_to(model) if is_lent else nullcontext()
    with lent, sampling.louder(model.get_input_embeddings().weight):
        outputs, attention = generate(model, shape.tokens(rows // GROUP, PROMPT_TOKENS), sampling.LONG)
    moments = [output.timestamps for output in outputs]
    began = max(max(row[0] for row in moments), min(row[sampling.SHORT - 1] for row in moments))
    ended = min(row[-1] for row in moments)
    gaps = [
        late - early for row in moments for early, late in pairwise(row) if began <= early < late <= ended
    ]
    if not gaps:
        raise RuntimeError(f"its {rows} rows never ran together")
    return round(statistics.median(gaps) * 1e3, 1), torch_flash.NAME if is_lent else attention


def generate(model: Any, prompts: list[list[int]], tokens: int, **options: Any) -> tuple[list[Any], str]:
    """Its outputs, a group for each prompt, and the name of its attention."""
    rows, on_gpu = GROUP * len(prompts), model.device.type == "cuda"
    choices = {"do_sample": True, "top_k": 0, "temperature": sampling.FLAT_TEMPERATURE} | options
    batching = ContinuousBatchingConfig(
        num_blocks=_kinds_of_pages(model) * (rows + 1) * math.ceil((len(prompts[0]) + tokens) / PAGE),
        max_batch_tokens=BATCH_TOKENS,
        max_requests_per_batch=rows,
        max_memory_percent=0.95,
        safety_margin=0.0,
        use_cuda_graph=on_gpu,
        q_padding_interval_size=min(rows, 64),
    )
    with model.continuous_batching_context_manager(
        GenerationConfig(max_new_tokens=tokens, eos_token_id=-1, **choices),
        continuous_batching_config=batching,
        warmup=False,
    ) as manager:
        attention = model.config._attn_implementation.removeprefix("paged|")
        manager.add_requests([prompt for prompt in prompts for _ in range(GROUP)], record_timestamps=True)
        outputs: list[Any] = []
        while len(outputs) < rows and manager.is_running():
            if output := manager.get_result(timeout=0.1):
                outputs.append(output)
    # It runs in a thread of its own, which keeps what went wrong.
    if error := manager.background_thread_status.fatal_error:
        raise error
    if failed := [output.error for output in outputs if output.error]:
        raise RuntimeError(failed[0])
    return outputs, attention


def _kinds_of_pages(model: Any) -> int:
    """It cuts the layers into equal groups of one kind of attention, and gives each group its own pages."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["full"]
    return len(kinds) // math.gcd(*map(kinds.count, set(kinds)))
