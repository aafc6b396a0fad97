"""A LoRA on the head and the embedding, tied or not, beside PEFT's."""

import json

import pytest
import torch
from in_peft import TOKENS, check_both_ways, load, made_by_peft
from in_transformers import in_transformers, write_tiny
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES, SIZES, TOWERS
from tiny_models import adapted, logits_of, relative_error
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nibble.checkpoint.adapter import save_adapter
from nibble.checkpoint.export import export_adapter, merge_adapter
from nibble.checkpoint.spelling import TRUNKS, Spelling
from nibble.errors import Refusal
from nibble.model.load import load_model
from nibble.model.lora.adapters import extract_adapter
from nibble.model.lora.others import read_loras, scoring_with
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings|tied).*")
BOTH = ("embed_tokens", "lm_head")
CPU = ModelSettings(device="cpu")


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path_factory):
    """Granite scales both the embedding and the logits."""
    torch.manual_seed(0)
    config = SIZES | FAMILIES["granite"] | {"tie_word_embeddings": request.param, "initializer_range": 0.1}
    folder = tmp_path_factory.mktemp("base")
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": [*BOTH], "ensure_weight_tying": True},
        {"target_modules": ["model.embed_tokens", "lm_head", "o_proj"], "layers_to_transform": [1]},
    ],
    ids=["head", "embedding", "tied factors", "beside some layers"],
)
def test_pefts_adapter_gives_its_logits_here_and_again_there(base, tmp_path, config):
    check_both_ways(base, tmp_path, config)


def test_peft_has_our_gradients_and_samples_and_a_merge_has_its_logits(base, tmp_path):
    model = adapted(base, targets=BOTH)
    save_adapter(tmp_path / "ours", extract_adapter(model, str(base)))
    theirs = PeftModel.from_pretrained(load(base), tmp_path / "ours", is_trainable=True)
    expected = theirs(TOKENS).logits
    for logits in (expected, logits_of(model, TOKENS.tolist())):
        logits.log_softmax(-1)[..., 7].sum().backward()
    grads = {
        name.removeprefix("base_model.model.").replace("embedding_", "").partition(".default")[0]: x.grad
        for name, x in theirs.named_parameters()
        if x.requires_grad
    }
    assert grads.keys() == model.trainable.keys() and len(grads) == 4
    assert max(relative_error(model.held[name].parameter.grad, grad) for name, grad in grads.items()) < 1e-4

    [[rollout]] = EmbeddedSampler(model).sample(TOKENS.tolist(), 1, Sampling(5, frozenset()), 0)
    drawn = torch.tensor([rollout.tokens])
    logprobs = (
        theirs(torch.cat((TOKENS, drawn), 1)).logits[:, -6:-1].log_softmax(-1).gather(2, drawn[..., None])
    )
    assert list(rollout.logprobs) == pytest.approx(logprobs.flatten().tolist(), abs=1e-4)

    merge_adapter(None, tmp_path / "ours", tmp_path / "merged", "fp32")
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] is False
    bare = load_model(base, None, CPU)
    with scoring_with(bare, read_loras(bare, tmp_path / "ours", LoraSettings(dtype="fp32"))):
        found = [logits_of(bare, TOKENS.tolist()), load(tmp_path / "merged")(TOKENS).logits]
    for logits in (*found, logits_of(load_model(tmp_path / "merged", None, CPU), TOKENS.tolist())):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma3", "nemotron_h"])
@torch.no_grad()
def test_peft_and_a_merge_follow_other_spellings_and_a_scaled_embedding(tmp_path, family):
    write_tiny(family, base := tmp_path / "base")
    model, kind = (
        adapted(base, targets=BOTH),
        AutoModelForImageTextToText if family in TOWERS else AutoModelForCausalLM,
    )
    save_adapter(tmp_path / "ours", extract_adapter(model, str(base)))
    merge_adapter(None, tmp_path / "ours", tmp_path / "merged", "fp32")
    theirs = PeftModel.from_pretrained(in_transformers(base, kind), tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    again, expected = (
        load_model(base, tmp_path / "theirs", CPU, LoraSettings(dtype="fp32")),
        logits_of(model, TOKENS.tolist()),
    )
    for found in (
        theirs(TOKENS).logits,
        in_transformers(tmp_path / "merged", kind)(TOKENS).logits,
        logits_of(again, TOKENS.tolist()),
    ):
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@torch.no_grad()
def test_peft_finds_nemotrons_embedding_beside_its_experts(tmp_path):
    write_tiny("nemotron_h", base := tmp_path / "base")
    model = adapted(base, targets=("embed_tokens", "up_proj", "down_proj"), experts="each")
    save_adapter(tmp_path / "ours", extract_adapter(model, str(base)))
    export_adapter(None, tmp_path / "ours", tmp_path / "peft")
    theirs = PeftModel.from_pretrained(in_transformers(base), tmp_path / "peft")
    again = load_model(base, tmp_path / "peft", CPU, LoraSettings(dtype="fp32"))
    for found in (theirs(TOKENS).logits, logits_of(again, TOKENS.tolist())):
        torch.testing.assert_close(found, logits_of(model, TOKENS.tolist()), atol=2e-4, rtol=0)


def test_an_adapter_that_brings_another_head_is_refused(base, tmp_path):
    made_by_peft(base, tmp_path / "peft", target_modules=["lm_head"])
    tensors = load_file(file := tmp_path / "peft/adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"][-1] += 0.01
    save_file(tensors, file)
    with pytest.raises(Refusal, match="differs from the base's"):
        load_model(base, file.parent, CPU)
    with pytest.raises(Refusal, match="differs from the base's"):
        export_adapter(base, file.parent, tmp_path / "out")


def test_all_linear_has_neither_unless_it_is_named_too(base):
    def targets(*asked):
        return set(load_model(base, None, CPU, LoraSettings(targets=asked, rank=1)).lora.targets)

    assert targets("all-linear").isdisjoint(BOTH)
    assert targets("all-linear", "lm_head") == targets("all-linear") | {"lm_head"}


@pytest.mark.parametrize("module", ["model.embed_tokens", "lm_head"])
@pytest.mark.parametrize("trunk", TRUNKS)
def test_either_alone_is_known_under_any_spelling(trunk, module):
    stored = Spelling(trunk).stored(module)
    assert Spelling.of([stored]).own(stored) == module
