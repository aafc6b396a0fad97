"""Each family, tiny and random, as transformers makes and saves it."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from in_transformers import check_against_transformers, config_of, every_projection, in_transformers
from made_up_models import CONFIGS, made_up, scores_and_gradients, worst_error
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES, LLAMA3, SIZES, TOWERS, VARIANTS, WRAPPED, YARN
from tiny_models import adapted, logits_of, random_tokens, relative_error, results_of
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import WEIGHTS, adapted_modules, load_adapter, save_adapter
from nibble.checkpoint.convert import dequantize_checkpoint
from nibble.checkpoint.export import export_adapter, merge_adapter
from nibble.data.template import Example
from nibble.errors import Refusal
from nibble.model.families import read_architecture, supported
from nibble.model.load import load_model
from nibble.model.lora.adapters import extract_adapter
from nibble.model.settings import LoraSettings, ModelSettings, ParallelSettings
from nibble.ops.attend import sizes
from nibble.ops.recur.reference import TOKENS_A_CHUNK
from nibble.ops.rope.reference import frequencies
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.train.optimizer import Optimizer
from nibble.train.settings import TrainSettings
from nibble.train.sft.loop import mean_loss

CPU = ModelSettings(device="cpu")
DENSE = ("llama", "qwen2", "qwen3", "mistral", "granite", "qwen3_5", "qwen3_5_text")
DENSE += ("gemma3_text", "gemma4_unified_text", "qwen4")
# As tp, ep and etp on two ranks. Where tp is 1, the ranks divide the data.
ON_RANKS = [
    (name, packed, layout)
    for name, packed in product(FAMILIES, (False, True))
    for layout in ([(2, 1, 1), (1, 1, 1)] if name in DENSE else [(2, 2, 1), (2, 1, 2), (1, 2, 1)])
]


def test_every_family_is_tested():
    assert set(supported()) == {*FAMILIES, "glm_moe_dsa", "qwen4_moe"}


@pytest.mark.parametrize(
    ("name", "packed"), [*product(FAMILIES, (False, True)), *((name, False) for name in VARIANTS)]
)
def test_logits_lora_gradients_and_greedy_samples_match_transformers(tiny, monkeypatch, name, packed):
    monkeypatch.setitem(sizes.QUERIES_A_CHUNK, "cpu", 16)
    monkeypatch.setitem(TOKENS_A_CHUNK, "cpu", 6)
    monkeypatch.setattr(sizes, "KEYS_WORTH_RECOMPUTING", 16)
    model = adapted(tiny(name, packed), targets=every_projection(tiny(name)), recompute=not packed)
    assert any(key.endswith(("o_proj.weight", "o_b_proj.weight")) for key in model.held) != packed
    check_against_transformers(tiny(name, packed), results_of(model))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_long_sequence_by_itself_gets_the_scores_and_gradients_that_chunks_give(monkeypatch, name):
    model, tokens = made_up(CONFIGS[name]), random_tokens(40).tolist()
    expected = scores_and_gradients(model, [Example(tokens[:3], tokens[3:])])
    monkeypatch.setattr(sizes, "KEYS_WORTH_RECOMPUTING", 16)
    assert worst_error(scores_and_gradients(model, [Example(tokens[:3], tokens[3:])]), expected) < 5e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_training_in_bf16_starts_at_fp32s_loss_and_lowers_it(tiny, name):
    lora, examples = (
        LoraSettings(rank=8, alpha=16, targets=every_projection(tiny(name))),
        [Example([5, 6], random_tokens(12).tolist())],
    )
    model = load_model(tiny(name), None, ModelSettings(device="cpu", dtype="bf16"), lora)
    optimizer, losses = Optimizer(model, TrainSettings(lr=1e-2, warmup_steps=0)), []
    for step in range(1, 5):
        losses.append(mean_loss(model, examples, 64))
        optimizer.step(step, losses[-1])
    assert losses[0] == pytest.approx(
        mean_loss(load_model(tiny(name), None, CPU, lora), examples, 64), rel=0.02
    )
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("name", ["llama", "granitemoe", "mixtral", "gemma4_text", "qwen3_5_moe"])
def test_transformers_loads_a_dequantized_copy_to_the_logits_of_the_nvfp4_base(tiny, tmp_path, name):
    dequantize_checkpoint(tiny(name, True), tmp_path / "plain")
    tokens = random_tokens(1, 12)
    found = logits_of(load_model(tiny(name, True), settings=CPU), tokens.tolist())
    # The copy is rounded to bf16, which may flip a token's choice of experts. Hence the median.
    error, rounding = (
        (found - in_transformers(folder)(tokens).logits).abs().median()
        for folder in (tmp_path / "plain", tiny(name))
    )
    assert error < rounding / 10


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("lengths", "scratch_gb"), [((3,), 0), ((4, 9, 1), 1)])
def test_the_sampler_matches_the_trainer(tiny, name, lengths, scratch_gb):
    model = adapted(tiny(name, True), targets=every_projection(tiny(name)))
    prompts = [random_tokens(length, seed=length).tolist() for length in lengths]
    sampling = Sampling(10, frozenset(range(0, 320, 8)))
    groups = EmbeddedSampler(model, scratch_gb).sample(prompts, 2, sampling, seed=1)
    for prompt, group in zip(prompts, groups, strict=True):
        for rollout in group:
            logits = logits_of(model, [prompt + rollout.tokens])[0, len(prompt) - 1 : -1]
            trained = -functional.cross_entropy(logits, torch.tensor(rollout.tokens), reduction="none")
            torch.testing.assert_close(torch.tensor(rollout.logprobs), trained, atol=3e-5, rtol=0)


@pytest.mark.parametrize(("name", "width"), [("qwen3", 2 * 2 * 16), ("deepseek_v3", 16 + 8)])
def test_the_cache_holds_each_shared_head_once_or_only_the_latent(tiny, name, width):
    engine = EmbeddedSampler(load_model(tiny(name), settings=CPU)).engine
    with engine.open(longest=10, pages=3):
        assert [store.shape for store in engine.runner.cache.stores.values()] == [(1 + 3 * 16, width)] * 2


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize(
    ("name", "experts", "targets"),
    [
        *((name, "each", None) for name in FAMILIES | WRAPPED),
        ("mixtral", "shared-outer", ("up_proj",)),
        ("qwen3_5_moe", "shared-outer", ("up_proj",)),
        ("qwen3_5_moe", "each", ("gate_proj", "up_proj", "down_proj")),
        ("qwen3_moe", "shared-outer", ("up_proj",)),
        ("granitemoe", "shared-outer", ("up_proj",)),
        ("granitemoe", "each", ("q_proj", "v_proj")),
        ("deepseek_v3", "none", None),
        # PEFT gives the experts a LoRA too, warns that it has no weights, and leaves it at zero.
        pytest.param("qwen3_moe", "none", None, marks=pytest.mark.filterwarnings("ignore:Found missing")),
    ],
)
def test_an_exported_adapter_gives_the_trainers_logits_in_peft(tiny, tmp_path, name, experts, targets):
    model = adapted(tiny(name), experts, targets=targets or every_projection(tiny(name)))
    save_adapter(tmp_path / "trained", extract_adapter(model, "base"))
    export_adapter(tiny(name), tmp_path / "trained", tmp_path / "peft")
    kind = AutoModelForImageTextToText if name in TOWERS else AutoModelForCausalLM
    reference, tokens = in_transformers(tiny(name), kind), random_tokens(2, 12)
    bare = reference(tokens).logits
    expected = PeftModel.from_pretrained(reference, tmp_path / "peft")(tokens).logits
    assert relative_error(bare, expected) > 0.01
    for folder in ("trained", "peft"):
        reloaded = load_model(tiny(name), tmp_path / folder, CPU, LoraSettings(dtype="fp32"))
        torch.testing.assert_close(logits_of(reloaded, tokens.tolist()), expected, atol=3e-5, rtol=0)
    torch.testing.assert_close(logits_of(model, tokens.tolist()), expected, atol=3e-5, rtol=0)


def test_granites_adapter_loads_in_peft_as_training_saves_it_and_comes_back_the_same(tiny, tmp_path):
    model, tokens = adapted(tiny("granitemoe"), targets=("gate_proj", "k_proj")), random_tokens(1, 12)
    save_adapter(tmp_path, adapter := extract_adapter(model, "base"))
    expected = PeftModel.from_pretrained(in_transformers(tiny("granitemoe")), tmp_path)(tokens).logits
    torch.testing.assert_close(logits_of(model, tokens.tolist()), expected, atol=3e-5, rtol=0)
    torch.testing.assert_close(load_adapter(tmp_path).factors, adapter.factors, atol=0, rtol=0)
    assert adapted_modules(tmp_path / WEIGHTS) == set(adapter.factors)


@pytest.mark.parametrize(
    ("stored", "into"), [("bf16", "bf16"), ("fp32", "bf16"), ("nvfp4", "bf16"), ("nvfp4", "nvfp4")]
)
def test_merging_into_granite_keeps_its_stacks(tiny, tmp_path, stored, into):
    base = tiny("granitemoe", stored == "nvfp4")
    if stored == "fp32":
        in_transformers(base).save_pretrained(base := tmp_path / "fp32")
    model = adapted(base, targets=("up_proj", "down_proj"))
    for held in model.trainable.values():
        held.parameter.data *= 2  # So that the update stands well clear of NVFP4's rounding.
    save_adapter(tmp_path / "trained", extract_adapter(model, "base"))
    merge_adapter(base, tmp_path / "trained", merged := tmp_path / "merged", into)
    assert Checkpoint.open(merged).is_packed("model.layers.0.block_sparse_moe.experts.3.up_proj.weight") == (
        into == "nvfp4"
    )
    if into == "nvfp4":
        dequantize_checkpoint(merged, merged := tmp_path / "plain")
    assert (
        load_file(merged / "model.safetensors").keys()
        == load_file(tiny("granitemoe") / "model.safetensors").keys()
    )
    tokens = random_tokens(2, 12)
    trained, bare = (logits_of(m, tokens.tolist()) for m in (model, load_model(base, settings=CPU)))
    error, update = ((x - trained).abs().median() for x in (in_transformers(merged)(tokens).logits, bare))
    assert error < update * (0.3 if into == "nvfp4" else 0.03)


def test_an_adapter_fits_its_bases_nvfp4_copy_and_no_other_model_of_the_same_shapes(tiny, tmp_path):
    save_adapter(tmp_path / "own", extract_adapter(adapted(tiny("llama"), dtype="bf16"), "first"))
    load_model(tiny("llama", True), tmp_path / "own", CPU)
    export_adapter(tiny("llama", True), tmp_path / "own", tmp_path / "exported")
    other = tiny("llama", seed=1)
    for folder in ("own", "exported"):
        with pytest.raises(Refusal, match=r"another base, .*shapes agree"):
            load_model(other, tmp_path / folder, CPU)
    with pytest.raises(Refusal, match="another base, first"):
        merge_adapter(other, tmp_path / "own", tmp_path / "merged", "bf16")

    in_peft = PeftModel.from_pretrained(in_transformers(other), tmp_path / "own")
    in_peft.save_pretrained(tmp_path / "foreign", save_embedding_layers=False)  # "auto" would ask the Hub.
    assert load_model(other, tmp_path / "foreign", CPU).trainable


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("llama", {}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}}),
        (
            "qwen3",
            {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": 4096, "use_sliding_window": False},
        ),
        ("qwen3_moe", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4, "attention_factor": 0.9}}),
        (
            "deepseek_v3",
            {
                "rope_theta": 1e4,
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 40,
                    "mscale": 1.0,
                    "mscale_all_dim": 1.0,
                    "original_max_position_embeddings": 4096,
                },
            },
        ),
    ],
)
def test_old_and_new_spellings_give_transformers_rotation(name, spelling):
    published = {key: value for key, value in (SIZES | FAMILIES[name]).items() if key != "rope_parameters"}
    published |= {"n_shared_experts": 1, "routed_scaling_factor": 2.5, **spelling}
    config = AutoConfig.for_model(**json.loads(json.dumps(published)))
    expected, architecture = AutoModelForCausalLM.from_config(config).model, read_architecture(published)
    assert architecture == read_architecture(config.to_dict())
    rotary = architecture.attention.rotary
    torch.testing.assert_close(frequencies(rotary, "cpu"), expected.rotary_emb.inv_freq, rtol=1e-6, atol=0)
    assert rotary.amplitude == pytest.approx(expected.rotary_emb.attention_scaling)
    assert architecture.attention.scale == pytest.approx(expected.layers[0].self_attn.scaling)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("deepseek_v3", {"attention_bias": True}, "attention_bias=True"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'; these are supported"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "each kind of layer"),
        ("llama", {"rope_parameters": "yarn"}, "does not describe a llama"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ("llama", {"sliding_window": 8}, "sliding window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("qwen2", {"sliding_window": 0}, "window is empty"),
        ("qwen2", {"sliding_window": "8"}, "'8' as GroupedQueryAttention.window"),
        ("qwen2", {"layer_types": ["full_attention"]}, "names 1 of its 2 layers"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise=0.01"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list=0"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type='per_head'"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "4 value heads cannot share 3"),
        ("qwen3_5_moe_text", {"layer_types": ["mamba"] * 3}, "'mamba' in layer_types"),
        ("deepseek_v32", {"index_topk_freq": 4}, "index_topk_freq=4"),
        ("llama", {"model_type": "mixtral2"}, "these are: deep.* nearest by name is mixtral"),
        (
            "llama",
            {"model_type": "gemma3n", "text_config": {"model_type": "gemma3n_text"}},
            "text model of 'gemma3n'",
        ),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "cannot choose 9 of 8"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("deepseek_v3", {"n_group": 5}, "2 of 5 groups"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4_text", {"hidden_activation": "silu"}, "hidden_activation='silu'"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers=4 leaves a layer with no keys"),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input=300"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "'sliding_window' in per_layer"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 32}}}, "layer 3 has other heads"),
        ("granitemoe", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
    ],
)
def test_what_the_model_does_not_follow_is_refused(tiny, name, change, cause):
    with pytest.raises(Refusal, match=cause):
        read_architecture(config_of(tiny(name)) | change)


def test_a_stored_head_is_refused_only_if_it_differs_from_the_embedding_it_is_tied_to(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tensors = load_file(tiny("llama") / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": embedding.clone()}, folder / "model.safetensors")
    load_model(folder, settings=CPU)
    save_file(tensors | {"lm_head.weight": 2 * embedding}, folder / "model.safetensors")
    with pytest.raises(Refusal, match="differs from the embedding"):
        load_model(folder, settings=CPU)


def test_leaving_out_the_experts_of_a_model_with_no_other_mlp_is_refused(tiny):
    with pytest.raises(Refusal, match=r"'gate_proj' matches nothing; choose from \['embed_tokens', 'k_proj'"):
        load_model(tiny("granitemoe"), None, CPU, LoraSettings(experts="none"))


def test_more_tensor_ranks_than_key_value_heads_are_refused(tiny):
    with pytest.raises(Refusal, match="tp=4 does not divide the 2 key-value heads"):
        load_model(tiny("llama"), settings=ModelSettings(parallel=ParallelSettings(tp=4)))


@pytest.mark.parametrize("name", [*FAMILIES, "no latent query"])
def test_nibble_memory_plans_what_it_measures(tiny, nibble, name):
    targets = f"lora.targets=[{','.join(every_projection(tiny(name)))}]"
    options = (tiny(name), "--set", "model.device=cpu", "--set", targets, "--set", "lora.rank=8", "--json")
    planned, measured = (
        json.loads(nibble("memory", *options, "--tokens", 256, *more)) for more in ((), ("--measure",))
    )
    assert measured["measured"]
    assert planned["weights_gb"] == pytest.approx(measured["weights_gb"], rel=0.02)
    assert planned["peak_gb"] == pytest.approx(measured["peak_gb"], rel=0.1)
    assert json.loads(nibble("memory", *options, "--tokens", 256, "--rl"))["peak_gb"] >= planned["peak_gb"]


@pytest.fixture(scope="module")
def on_two_ranks(tiny, tmp_path_factory):
    """One launch for all families and layouts."""
    folder = tmp_path_factory.mktemp("ranks")
    jobs = {
        f"{name} {packed} {layout}": [str(tiny(name, packed)), layout] for name, packed, layout in ON_RANKS
    }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run(
        [sys.executable, Path(__file__).with_name("families_worker.py"), folder], check=True, timeout=900
    )
    return lambda *job: load_file(folder / f"{' '.join(map(str, job))}.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "packed", "layout"), ON_RANKS)
def test_each_parallel_layout_matches_transformers(tiny, on_two_ranks, name, packed, layout):
    check_against_transformers(tiny(name, packed), on_two_ranks(name, packed, layout))
