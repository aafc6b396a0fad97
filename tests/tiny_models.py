"""Ways to load and run the tiny models that several test files, and their child processes, share."""

import torch

from nibble.model.context import TreeContext
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.model.tree import TokenTree
from nibble.system.seeds import derive_seed


def adapted(folder, experts="each", lora_dtype="fp32", targets=None, **settings):
    """In fp32, with a LoRA whose B is random too, and the same under every layout."""
    lora = LoraSettings(
        rank=8, alpha=16, experts=experts, dtype=lora_dtype, targets=targets or LoraSettings().targets
    )
    model = load_model(folder, None, ModelSettings(**{"device": "cpu", "dtype": "fp32", **settings}), lora)
    for name, held in model.trainable.items():
        if name.endswith("lora_B"):
            generator = torch.Generator().manual_seed(derive_seed(name))
            whole = 0.05 * torch.randn(held.shard.whole_shape, generator=generator)
            held.parameter.data.copy_(whole[held.shard.index])
    return model


def random_tokens(*shape, seed=0):
    return torch.randint(5, 260, shape, generator=torch.Generator().manual_seed(seed))


def logits_of(model, sequences):
    tree, device = TokenTree(sequences), model.ranks.device
    logits = model.logits(model(torch.from_numpy(tree.tokens).to(device), TreeContext(tree, device)))
    return torch.stack([logits[path] for path in tree.paths])


def relative_error(found, expected):
    return float((found.detach().cpu() - expected.detach().cpu()).norm() / expected.detach().norm())
