"""Steps that launch the kernels that sampling will, for `ahead.py` to note, on an engine of their own."""

from dataclasses import replace
from itertools import cycle

from nibble.model.language_model import LanguageModel
from nibble.sampling import Sampling
from nibble.sampling.engine.core import Engine
from nibble.sampling.engine.pages import pages_for
from nibble.sampling.engine.prefixes import SHORTEST, STRIDE
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.engine.sizes import FEWEST_ROWS, MOST_ROWS, padded_rows

SHORT_PROMPT, LONG_PROMPT = 16, 1024


def rehearse_sampling(
    model: LanguageModel, settings: EngineSettings, sampling: Sampling, sequences: int, longest: int
) -> None:
    """For so many samples at a time, of up to `longest` tokens with their prompts."""
    engine = Engine(model, settings.model_copy(update={"graphs": False}))
    sequences = min(padded_rows(sequences), settings.seats)
    long, tokens = min(LONG_PROMPT, max(longest, SHORT_PROMPT)), cycle(range(model.architecture.vocabulary))
    prefills = ((max(min(MOST_ROWS // long, sequences) >> n, 1), long) for n in range(5))
    decodes = ((sequences >> n, 1) for n in range((sequences // FEWEST_ROWS).bit_length()))
    batches = [
        [Request([next(tokens)] * length, replace(sampling, max_tokens=1), 0) for _ in range(count)]
        for count, length in dict.fromkeys((*prefills, (1, long // 2), (1, long // 4), *decodes))
    ]
    # Rows that have so long a prefix in common take kernels of their own.
    sharing = Request([0] * (SHORTEST + STRIDE), replace(sampling, max_tokens=3), 0)
    if sharing.length <= longest:
        batches.append([replace(sharing) for _ in range(sequences)])
    pages = 2 * (pages_for(MOST_ROWS) + sequences)
    with engine.open(max(longest, long), pages, sequences):
        for requests in batches:
            for request in requests:
                engine.submit(request)
            while engine.busy:
                engine.step()
