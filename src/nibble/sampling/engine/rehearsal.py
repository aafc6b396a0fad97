"""Steps that launch the kernels that sampling will, for `ahead.py` to note, on an engine of their own."""

from dataclasses import replace

from nibble.model.language_model import LanguageModel
from nibble.model.rehearsal import first_layers
from nibble.sampling import Sampling
from nibble.sampling.engine.core import Engine
from nibble.sampling.engine.pages import pages_for
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.engine.sizes import FEWEST_ROWS, MOST_ROWS, padded_rows

SHORT_PROMPT, LONG_PROMPT = 16, 1024


def rehearse_sampling(
    model: LanguageModel, settings: EngineSettings, sampling: Sampling, sequences: int, longest: int
) -> None:
    """For so many samples at a time, of up to `longest` tokens with their prompts."""
    engine = Engine(model, settings.model_copy(update={"graphs": False}))
    sampling, sequences = replace(sampling, max_tokens=1), min(padded_rows(sequences), settings.seats)
    long = min(LONG_PROMPT, max(longest, SHORT_PROMPT))
    prefills = ((max(min(MOST_ROWS // long, sequences) >> n, 1), long) for n in range(5))
    decodes = ((sequences >> n, 1) for n in range((sequences // FEWEST_ROWS).bit_length()))
    batches = dict.fromkeys((*prefills, (1, long // 2), (1, long // 4), *decodes))
    pages, token = 2 * (pages_for(MOST_ROWS) + sequences), 0
    with first_layers(model), engine.open(max(longest, long), pages, sequences):
        for count, length in batches:
            for _ in range(count):  # No two share a prefix.
                token = (token + 1) % model.architecture.vocabulary
                engine.submit(Request([token] * length, sampling, 0))
            while engine.busy:
                engine.step()
