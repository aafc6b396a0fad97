"""The template that a run trains with, checked against the base's weights and the data."""

from collections.abc import Sequence
from pathlib import Path

import torch

from nibble.checkpoint import Checkpoint
from nibble.data import Chat
from nibble.data.chats import shelve_chats
from nibble.data.settings import RowSettings
from nibble.data.template import NoTemplate, Template
from nibble.model.architecture import EMBEDDING
from nibble.nvfp4 import Packed, dequantize
from nibble.system.progress import common_notice

# Of a typical row's length. SmolLM2's base has <|im_end|> 0.015 from another row, and its Instruct 0.14.
ALIKE = 0.05
BANDS, BAND, LAST_ROWS = 16, 64, 2048
NO_FORM = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{% endfor %}"
)


def training_template(folder: Path, settings: RowSettings, chats: Sequence[Chat] = ()) -> Template:
    """A model with no template can be trained on plain text or tokens. A prompt is then continued."""
    try:
        template = Template.from_settings(folder, settings)
    except NoTemplate:
        if not chats or any(chat.document is None for chat in shelve_chats(chats)):
            raise
        template = Template(folder, settings.template_options, NO_FORM, settings.allow_control_tokens)
    if not (settings.replace_untrained_stop and any(folder.glob("*.safetensors"))):
        return template
    others = template.spare_stops()
    untrained = untrained_tokens(Checkpoint.open(folder), sorted({*template.trained_stops, *others}))
    if not (faulty := sorted(untrained & template.trained_stops)):
        return template
    name = template.tokenizer.convert_ids_to_tokens
    cause = f"The base never learned to write {name(faulty[0])}, which takes a LoRA on lm_head to teach"
    if (stop := next((token for token in others if token not in untrained), None)) is None:
        common_notice(
            f"Warning: {cause}. It has no other control token to end a turn with, so it may not stop."
        )
        return template
    common_notice(f"{cause}. So turns end with {name(stop)} instead. replace_untrained_stop=false keeps it.")
    return template.ending_turns_with(stop)


def untrained_tokens(checkpoint: Checkpoint, tokens: Sequence[int]) -> set[int]:
    """Those whose row of the head is nothing, the mean row, or the twin of another.

    Rows that are never a target all get the same gradient, and so end up alike. No hidden state can then
    make one of them likelier than its twin.
    """
    head = "lm_head.weight" if "lm_head.weight" in checkpoint else EMBEDDING
    count = checkpoint.shape(head)[0] if head in checkpoint else 0
    if not (tokens := [token for token in tokens if token < count]):
        return set()

    def read(start: int, stop: int) -> dict[int, torch.Tensor]:
        rows = range(max(start, 0), min(stop, count))
        stored = checkpoint.read(head, slice(rows.start, rows.stop))
        values = dequantize(stored, torch.float32) if isinstance(stored, Packed) else stored.float()
        return dict(zip(rows, values, strict=True))

    rows: dict[int, torch.Tensor] = {}
    for start in range(0, count, max(count // BANDS, BAND)):
        rows |= read(start, start + BAND)
    spread_ND = torch.stack(list(rows.values()))
    rows |= read(count - LAST_ROWS, count)  # Added and unused tokens lie there, or beside each other.
    for band in {token // BAND for token in tokens}:
        rows |= read((band - 1) * BAND, (band + 2) * BAND)
    others_ND = torch.stack([*rows.values(), spread_ND.mean(0), torch.zeros_like(spread_ND[0])])
    distances_TN = torch.cdist(torch.stack([rows[token] for token in tokens]), others_ND)
    nearest_T = distances_TN.kthvalue(2).values  # The first is the row itself.
    limit = ALIKE * spread_ND.norm(dim=1).median()
    return {token for token, nearest in zip(tokens, nearest_T, strict=True) if nearest <= limit}
