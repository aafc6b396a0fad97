"""Models with made-up weights, and a forking batch for them. They need no files and no transformers."""

import json

import torch
from tiny_families import FAMILIES, GAINS, SIZES, VARIANTS
from tiny_models import random_tokens, relative_error, with_random_b

from nibble.checkpoint import packs
from nibble.checkpoint.convert import quantize_checkpoint
from nibble.checkpoint.folder import save_weights
from nibble.data.template import Example
from nibble.experiment.base.tokenizer import write_tokenizer
from nibble.model.architecture import expert_name
from nibble.model.families import read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.loading.random_weights import RandomWeights
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.nvfp4 import quantize
from nibble.ops.score.truncation import WHOLE
from nibble.system.seeds import derive_seed
from nibble.train.batches import micro_batches

DEFAULTS = {"num_experts_per_tok": 2, "first_k_dense_replace": 1, "n_shared_experts": 1}
DEFAULTS |= {"routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}
CONFIGS = {name: DEFAULTS | SIZES | config for name, config in (FAMILIES | VARIANTS).items()}
CONFIGS["glm_moe_dsa"] = CONFIGS["deepseek_v32"] | {
    "model_type": "glm_moe_dsa",
    "n_routed_experts": 6,
    "n_group": 1,
    "topk_group": 1,
    "indexer_types": ["full", "shared"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}


class MadeUp(RandomWeights):
    """Norms and biases are random too, so that none can go unused."""

    def read(self, name, rows=slice(None), columns=slice(None)):
        if name.endswith("tid2eid"):
            return super().read(name, rows, columns)
        shape, generator = self.shape(name), torch.Generator(self.device).manual_seed(derive_seed(name))
        values = torch.randn(shape, generator=generator, device=self.device)
        if len(shape) == 1:
            return (0.1 * values + name.endswith(GAINS))[rows]
        values = (values if "embed" in name and len(values) > 1000 else values / shape[-1] ** 0.5).bfloat16()
        if not (self.pack and packs(name, shape, self.pack)):
            return values[rows, columns].clone()
        whole, (start, stop, _) = quantize(values), columns.indices(shape[1])
        codes, scales = (
            whole.codes[rows, start // 2 : stop // 2],
            whole.block_scales[rows, start // 16 : stop // 16],
        )
        return type(whole)(codes.contiguous(), scales.contiguous(), whole.tensor_scale)


def made_up(config, pack=None, lora=None, drawn_on="cpu", **settings):
    architecture = read_architecture(config)
    lora = LoraSettings(**{"rank": 6, "alpha": 12, "dtype": "fp32", "targets": "all-linear", **(lora or {})})
    settings = ModelSettings(**{"device": "cpu", "dtype": "fp32", "fused": False, **settings})
    source = MadeUp(architecture, pack=pack, device=drawn_on)
    return with_random_b(LanguageModel(source, architecture, settings, architecture.name_targets(lora)))


def write_made_up(folder, config):
    """A checkpoint with its experts packed."""
    source, unpacked = MadeUp(architecture := read_architecture(config)), folder / "unpacked"
    unpacked.mkdir()
    names = (expert_name(name, e) for name, x in architecture.weights.items() for e in range(x.experts or 1))
    save_weights(unpacked, {name: source.read(name) for name in names})
    (unpacked / "config.json").write_text(json.dumps(config))
    write_tokenizer(unpacked, ["yes no yes", "no"])
    quantize_checkpoint(unpacked, folder / "packed", pack="experts")
    return folder / "packed"


def forking(length):
    """Two answers to one prompt, of which one forks again, and a sequence by itself."""
    rows = random_tokens(4, length).tolist()
    prompt = rows[0][: length // 3]
    answers = rows[0][length // 3 :], rows[1][: length // 2], rows[1][: length // 4] + rows[2][: length // 4]
    return [*(Example(prompt, answer) for answer in answers), Example(rows[3][:1], rows[3][1 : length // 2])]


def scores_and_gradients(model, examples, temperature=0.8, with_entropy=True, truncation=WHOLE):
    """Of a loss that weighs each token's log-probability and entropy differently."""
    [batch] = micro_batches(model, examples, budget=10**6)
    logprobs, entropy, kept = batch.score(temperature, with_entropy, truncation)
    weights = torch.linspace(0.5, 1.5, len(logprobs), device=logprobs.device)
    loss = (0.3 * entropy * weights.flip(0) - logprobs * weights).mean()
    gradients = torch.autograd.grad(loss, [held.parameter for held in model.trainable.values()])
    scores = {"logprobs": logprobs} | ({"entropy": entropy} if with_entropy else {})
    scores |= {} if truncation == WHOLE else {"kept": kept}
    return scores | dict(zip(model.trainable, gradients, strict=True))


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    return float(torch.tensor([relative_error(found[name], expected[name]) for name in expected]).max())
