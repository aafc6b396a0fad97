"""DeepSeek-V4 at its true rates, in its own files, and its refusals. test_families.py has the rest."""

import json
import re
import shutil

import pytest
import torch
from in_transformers import config_of, in_transformers, logits_with_merged_factors, write_tiny
from made_up_models import CONFIGS, made_up
from safetensors.torch import load_file, save_file
from tiny_families import DEEPSEEK_V4, FAMILIES
from tiny_models import adapted, logits_of, random_tokens, relative_error
from torch.nn import functional

from nibble.checkpoint.adapter import save_adapter
from nibble.checkpoint.convert import quantize_checkpoint
from nibble.checkpoint.export import export_adapter, merge_adapter
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.model.load import load_model
from nibble.model.lora.adapters import extract_adapter
from nibble.model.settings import ModelSettings, ParallelSettings
from nibble.ops.attend.pools import MOST_STRIDE
from nibble.ops.tree import TokenTree
from nibble.sampling import Sampling, speculative
from nibble.sampling.engine.pages import PAGE
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.engine.scheduler import Request
from nibble.sampling.engine.sizes import page_bytes
from nibble.sampling.engine.windows import Window

CPU = ModelSettings(device="cpu")
TRUE_RATES = {
    "compress_rate_hca": 128,
    "sliding_window": 128,
    "max_position_embeddings": 1024,
    "index_topk": 16,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_branches_within_pools_of_128_have_transformers_logits_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "deepseek_v4", DEEPSEEK_V4 | TRUE_RATES)
    write_tiny("deepseek_v4", tmp_path)
    model, tokens = adapted(tmp_path, targets=("all-linear",), recomputed_layers=2), random_tokens(3, 270)
    tokens[1, :201], tokens[2, :70] = tokens[0, :201], tokens[0, :70]
    factors = {name: held.parameter for name, held in model.trainable.items()}
    results = []
    for logits in (
        logits_of(model, tokens.tolist()),
        logits_with_merged_factors(in_transformers(tmp_path), factors, tokens),
    ):
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        results.append([logits, *torch.autograd.grad(loss, list(factors.values()))])
    assert len(TokenTree(tokens.tolist())) == 270 + 69 + 200
    assert max(map(relative_error, *results)) < 1e-4


def test_later_turns_go_on_from_shared_pages_whose_window_has_moved_on():
    """Pages that are sealed part full put pools at every offset within a page."""
    model, sampling = made_up(CONFIGS["deepseek_v4"]), Sampling(7, frozenset())
    engine, prompts = EmbeddedSampler(model).engine, [random_tokens(45).tolist()] * 2
    with engine.open(longest=100, pages=30):
        for store in engine.runner.cache.stores.values():
            store.fill_(torch.nan)
        assert len(engine.runner.cache.windowed) == 3 + 3
        for turn in range(3):
            requests, answers = [Request(x, sampling, 2 * turn + n) for n, x in enumerate(prompts)], {}
            for request in requests:
                engine.submit(request)
            while engine.busy:
                answers.update(engine.step())
            for prompt, rollout in zip(prompts, map(answers.get, requests), strict=True):
                logits = logits_of(model, [prompt + rollout.tokens])[0, len(prompt) - 1 : -1]
                expected = logits.log_softmax(1)[range(7), rollout.tokens]
                torch.testing.assert_close(torch.tensor(rollout.logprobs), expected, atol=3e-5, rtol=0)
            prompts = [[*request.tokens, *answers[request].tokens, 9, 8] for request in requests]


def test_a_token_leaves_only_its_share_of_the_pools_in_the_cache():
    sizes = {"head_dim": 512, "index_head_dim": 128}
    architecture = read_architecture(CONFIGS["deepseek_v4"] | TRUE_RATES | sizes)
    lasting = page_bytes(architecture, 1, 1024, 2) - Window.of(architecture, 1, 1024, 2, 0).page_bytes
    assert PAGE % MOST_STRIDE == 0 and lasting == 2 * (PAGE * (512 + 128) // 4 + 512)


def as_deepseek_stores(name, values):
    """With random codes, and what they stand for."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    name, scale = name.replace(".attn.norm.", ".attn.kv_norm."), name.replace(".weight", ".scale")
    if ".experts." in name:
        codes, exponents = (
            torch.randint(16, values.shape),
            torch.randint(120, 124, (len(values), values.shape[1] // 32)),
        )
        values = E2M1[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
        stored = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(torch.int8)
    elif re.search(r"shared_experts|attn\.w|indexer\.wq_b", name):
        stored, exponents = (
            (values * 64).to(torch.float8_e4m3fn),
            torch.full([-(-n // 128) for n in values.shape], 121),
        )
        values = stored.float() / 64
    else:
        return {name: values}, values
    return {name: stored, scale: exponents.byte().view(torch.float8_e8m0fnu)}, values.bfloat16()


def test_deepseeks_own_files_give_transformers_logits_and_so_does_a_merge_into_them(tiny, tmp_path):
    torch.manual_seed(0)
    own, plain = (shutil.copytree(tiny("deepseek_v4"), tmp_path / name) for name in ("own", "plain"))
    pairs = {name: as_deepseek_stores(name, x) for name, x in load_file(plain / "model.safetensors").items()}
    save_file(
        {name: x for stored, _ in pairs.values() for name, x in stored.items()}, own / "model.safetensors"
    )
    save_file({name: x for name, (_, x) in pairs.items()}, plain / "model.safetensors", {"format": "pt"})
    fp8 = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    (own / "config.json").write_text(
        json.dumps(config_of(own) | {"expert_dtype": "fp4", "quantization_config": fp8})
    )
    tokens = random_tokens(1, 20)
    found = logits_of(load_model(own, settings=CPU), tokens.tolist())
    torch.testing.assert_close(found, in_transformers(plain)(tokens).logits, atol=5e-5, rtol=0)

    model = adapted(own, targets=("all-linear",))
    save_adapter(tmp_path / "trained", extract_adapter(model, "base"))
    merge_adapter(own, tmp_path / "trained", tmp_path / "merged", "fp32")
    assert "layers.0.ffn.experts.0.w1.weight" in load_file(tmp_path / "merged/model.safetensors")
    expected = in_transformers(tmp_path / "merged")(tokens).logits
    torch.testing.assert_close(logits_of(model, tokens.tolist()), expected, atol=5e-5, rtol=0)


def test_quantizing_carries_a_tower_that_lies_beside_the_layers_as_in_v4_flash_vision(tiny, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v4"), tmp_path / "model")
    names = ("vision.patch_embed.proj.weight", "aligner.w1.weight", "aligner.w2.weight")
    tower = {name: torch.randn(32, 64).bfloat16() for name in names}
    save_file(load_file(folder / "model.safetensors") | tower, folder / "model.safetensors")
    quantize_checkpoint(folder, tmp_path / "packed", pack="all")
    written = load_file(tmp_path / "packed/model.safetensors")
    torch.testing.assert_close({name: written[name] for name in tower}, tower, atol=0, rtol=0)


def test_servers_get_a_key_for_each_expert_and_sglang_no_attention(tiny, tmp_path):
    base = tiny("deepseek_v4")
    for name in ("down_proj", "q_b_proj"):
        save_adapter(tmp_path / name, extract_adapter(adapted(base, targets=(name,)), "base"))
    for server in ("vllm", "sglang"):
        export_adapter(base, tmp_path / "down_proj", tmp_path / server, server)
        keys = load_file(tmp_path / server / "adapter_model.safetensors")
        assert "base_model.model.model.layers.2.mlp.experts.7.down_proj.lora_B.weight" in keys
    with pytest.raises(Refusal, match="no LoRA for q_b_proj in deepseek_v4"):
        export_adapter(base, tmp_path / "q_b_proj", tmp_path / "refused", "sglang")


def test_a_table_that_names_an_absent_expert_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v4"), tmp_path / "model")
    tensors = load_file(tiny("deepseek_v4") / "model.safetensors")
    tensors["model.layers.0.ffn.gate.tid2eid"][7, 1] = 8
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(Refusal, match="tid2eid names experts that are not among the 8"):
        load_model(folder, settings=CPU)


def test_speculative_decoding_leaves_it_to_the_engine():
    assert speculative.obstacle(made_up(CONFIGS["deepseek_v4"])) == "a model that pools its keys"


def test_more_tensor_ranks_than_groups_of_heads_are_refused():
    with pytest.raises(Refusal, match="tp=4 does not divide the 2 groups"):
        read_architecture(CONFIGS["deepseek_v4"]).check_layout(ParallelSettings(tp=4))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ({"n_shared_experts": 2}, "n_shared_experts=2"),
        ({"num_key_value_heads": 2}, "num_key_value_heads=2"),
        ({"compress_ratios": [0, 4, 16]}, "16 in compress_ratios"),
        ({"compress_ratios": [0, 4]}, "names 2 of its 3 layers"),
        ({"compress_rate_hca": 0}, "compresses 0 tokens"),
        ({"mlp_layer_types": ["dense"] * 3}, "'dense' in mlp_layer_types"),
        ({"o_groups": 3}, "4 heads cannot make 3 groups"),
        ({"qk_rope_head_dim": 24}, "24 of a head's 16"),
        ({"index_topk": 0}, "would choose nothing"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
    ],
    ids=str,
)
def test_what_it_does_not_follow_is_refused(change, cause):
    with pytest.raises(Refusal, match=cause):
        read_architecture(CONFIGS["deepseek_v4"] | change)


def test_the_releases_keys_and_transformers_own_describe_one_model(tiny):
    stated = CONFIGS["deepseek_v4"] | {"routed_scaling_factor": 1.5}
    assert "compress_ratios" not in config_of(tiny("deepseek_v4"))
    assert read_architecture(stated) == read_architecture(config_of(tiny("deepseek_v4")))
