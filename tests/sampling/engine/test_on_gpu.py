"""The engine on a card, with its kernels and graphs, against the trainer on the CPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from tiny_families import FAMILIES, SIZES, VARIANTS
from tiny_models import logits_of, random_tokens

from nibble.data.template import Example
from nibble.model.families import read_architecture
from nibble.model.language_model import LanguageModel
from nibble.model.loading.random_weights import RandomWeights
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.nvfp4 import Packed
from nibble.ops.score.truncation import Truncation
from nibble.ops.tree import TokenTree
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.sglang.server import free_port
from nibble.train.batches import micro_batches

pytestmark = pytest.mark.gpu

SPARSE = {
    "model_type": "glm_moe_dsa",
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "index_head_dim": 16,
}
CONFIGS = (
    FAMILIES
    | VARIANTS
    | {"glm": FAMILIES["deepseek_v3"] | SPARSE | {"index_topk": 8, "rope_parameters": None}}
)
WIDE = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128, "head_dim": 64}
WIDE_LATENT = {
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
WIDE_SHARED = WIDE | {"shared_expert_intermediate_size": 128}
WIDE_MAMBA = {"mamba_head_dim": 64, "ssm_state_size": 128, "moe_shared_expert_intermediate_size": 256}


class Lively(RandomWeights):
    """Norms and biases that matter, and an embedding that routes each token its own way."""

    def read(self, name, *index):
        values = super().read(name, *index)
        if isinstance(values, Packed) or values.ndim == 2:
            return values * 50 if "embed" in name and not self.architecture.tied_head else values
        return values + 0.2 * torch.randn(values.shape, generator=torch.Generator().manual_seed(len(name)))


def build(name, device, dtype="fp32", changes=None, pack=None, backend="auto", **lora):
    from transformers import AutoConfig

    config = json.loads(json.dumps(SIZES | CONFIGS[name] | (changes or {})))
    if not config["model_type"].startswith(("qwen4", "nemotron")):  # An older transformers may lack these.
        config = AutoConfig.for_model(**config).to_dict()
    architecture = read_architecture(config)
    targets = architecture.name_targets(LoraSettings(targets=("all-linear",))).targets
    lora = LoraSettings(**{"rank": 8, "alpha": 16, "targets": targets, **lora})
    model = LanguageModel(
        Lively(architecture, pack=pack),
        architecture,
        ModelSettings(device=device, dtype=dtype, backend=backend),
        lora,
    )
    update(model, 0)
    return model


def update(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, held in model.trainable.items():
        if name.endswith("lora_B"):
            held.parameter.data.copy_(0.05 * torch.randn(held.parameter.shape, generator=generator))


def gaps(oracle, prompts, groups):
    return signed_gaps(oracle, prompts, groups).abs()


@torch.no_grad()
def signed_gaps(oracle, prompts, groups):
    found = []
    for prompt, group in zip(prompts, groups, strict=True):
        for rollout in group:
            logprobs = (
                logits_of(oracle, [prompt + rollout.tokens[:-1]])[0, len(prompt) - 1 :].log_softmax(-1).cpu()
            )
            found.append(logprobs[range(len(logprobs)), rollout.tokens] - torch.tensor(rollout.logprobs))
    return torch.cat(found)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_moe",
        "glm",
        "unnormalized softmax",
        "no latent query",
        "granitemoe",
        "gpt_oss",
        "gemma3_text",
        "gemma4_text",
        "glm4_moe",
        "minimax_m2",
        "deepseek_v32",
        "qwen3_next",
        "qwen3_5_text",
        "glm5_next",
        "deepseek_v4",
        "qwen4",
        "qwen4_exp",
        "qwen4_moe",
        "nemotron_h",
        "experts at full width",
    ],
)
def test_a_step_through_the_kernels_gives_the_trainers_logprobs(name):
    model, prompts = build(name, "cuda"), [random_tokens(n, seed=n).tolist() for n in (1, 10)]
    groups = (sampler := EmbeddedSampler(model)).sample(prompts, 1, Sampling(40, frozenset()), 0)
    assert sampler.engine.runner.graphs.captured
    assert gaps(build(name, "cpu"), prompts, groups).max() < 3e-5


@pytest.mark.parametrize(
    ("name", "changes", "pack", "lora"),
    [
        ("qwen3_moe", WIDE, "experts", {"rank": 16}),
        ("qwen3_moe", WIDE, "all", {"rank": 6, "targets": ("up_proj", "o_proj")}),
        ("qwen3_moe", WIDE | {"moe_intermediate_size": 96}, "all", {}),
        ("qwen3_moe", WIDE, "experts", {"targets": ("q_proj", "v_proj", "lm_head", "embed_tokens")}),
        ("qwen3_5_moe_text", WIDE_SHARED, "experts", {"rank": 16}),
        ("qwen4_exp", WIDE_SHARED | {"indexer_head_dim": 64, "indexer_budget": 128}, "experts", {"rank": 16}),
        ("nemotron_h", WIDE | WIDE_MAMBA | {"moe_latent_size": 128}, "experts", {"rank": 16}),
        ("nemotron_h", WIDE | WIDE_MAMBA | {"moe_latent_size": None}, "all", {"rank": 16}),
        ("gpt_oss", {"hidden_size": 320, "intermediate_size": 320, "head_dim": 64}, "experts", {"rank": 16}),
        ("gemma4_text", WIDE | {"global_head_dim": 512, "sliding_window": 20}, "experts", {"rank": 16}),
        ("glm", WIDE | WIDE_LATENT | {"index_topk": 64}, "all", {"rank": 64, "experts": "shared-outer"}),
    ],
)
def test_graphs_in_bf16_follow_updates_and_a_new_cache_with_no_new_capture(name, changes, pack, lora):
    model, oracle = (
        build(name, *where, changes, pack, **lora) for where in (("cuda", "bf16"), ("cpu", "fp32"))
    )
    sampler, prompts = EmbeddedSampler(model), [random_tokens(n, seed=n).tolist() for n in (3, 40)]
    graphs, clutter = [], []
    for version in (1, 2):
        update(model, version)
        sampler.publish(version)
        groups = sampler.sample(prompts, 6, Sampling(40, frozenset()), version)
        stale = gaps(oracle, prompts, groups).mean()
        update(oracle, version)
        exact, trained = (signed_gaps(each, prompts, groups) for each in (oracle, model))
        own, apart, rounding = (gap.abs().mean() for gap in (exact, trained, trained - exact))
        most = 2**-4 if name == "gemma4_text" else 2**-7  # Its attention's scores have no scale.
        assert max(own, apart) < 1.5 * rounding < min(most, stale)  # The rounding is the trainer's own.
        graphs.append(dict(sampler.engine.runner.graphs.captured))
        clutter += [torch.full((n,), torch.nan, device="cuda") for n in range(1000, 200_000, 1000)]
    assert graphs[0] and graphs[0] == graphs[1]


@pytest.mark.parametrize("name", ["qwen4_exp", "nemotron_h"])
def test_under_graphs_a_second_turn_goes_on_from_the_states_of_the_first(name):
    sampler, oracle = EmbeddedSampler(build(name, "cuda"), 0, EngineSettings(seats=5)), build(name, "cpu")
    prompts = [random_tokens(n, seed=n).tolist() for n in (3, 40, 9)]
    for turn in range(2):
        groups = sampler.sample(prompts, 3, Sampling(20, frozenset(range(0, 320, 32))), turn)
        assert gaps(oracle, prompts, groups).max() < 1e-4
        prompts = [[*prompt, *group[0].tokens, 3] for prompt, group in zip(prompts, groups, strict=True)]
    assert sampler.engine.runner.graphs.captured


@pytest.mark.parametrize("cuts", [{}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.5}])
def test_graphs_and_preemption_change_no_token(cuts):
    model, prompts = build("glm", "cuda"), [random_tokens(n, seed=n).tolist() for n in (3, 40, 9)]
    sampling, tight = (
        Sampling(50, frozenset(range(0, 320, 64)), **cuts),
        EngineSettings(seats=5, cache_gb=5e-5),
    )
    runs = [
        [
            r.tokens
            for group in EmbeddedSampler(model, 0, settings).sample(prompts, 4, sampling, 0)
            for r in group
        ]
        for settings in (EngineSettings(), EngineSettings(graphs=False), tight)
    ]
    assert runs[0] == runs[1] == runs[2]


def test_a_step_that_cannot_be_captured_says_why_once_and_runs_without(capfd):
    model, arguments = build("qwen3_moe", "cuda"), ([list(range(40))], 3, Sampling(9, frozenset()), 0)
    expected = EmbeddedSampler(model).sample(*arguments)
    model.register_forward_pre_hook(lambda _, steps: steps[0].tokens.tolist() and None)
    assert EmbeddedSampler(model).sample(*arguments) == expected
    assert capfd.readouterr().err.count("without CUDA graphs") == 1


def test_ranks_that_share_experts_over_nccl_draw_what_one_rank_draws(packed_glm, tmp_path):
    """NCCL lets ranks share one card if each claims to be another host. They talk over loopback."""
    (tmp_path / "reward.py").write_text(
        "def low(completion_ids, **_):\n    return [sum(t) / 1e3 for t in completion_ids]\n"
    )
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "yes"}\n{"prompt": "no no no yes"}\n')
    command = [
        sys.executable,
        "-m",
        "nibble",
        "rl",
        f"--model={packed_glm}",
        "--task=reward.py:low",
        "--data=prompts.jsonl",
        "--steps=2",
    ]
    settings = (
        "model.dtype=fp32",
        "max_tokens=6",
        "groups=2",
        "group_size=3",
        "evaluation_samples=0",
        "held_out=0",
    )
    command += [f"--set={setting}" for setting in settings]
    shared = {
        "WORLD_SIZE": "4",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    runs = [(["--out=one"], {})] + [
        (
            ["--out=four", "--set=model.parallel={tp: 2, ep: 2, etp: 2}"],
            shared | {"RANK": str(rank), "NCCL_HOSTID": f"host{rank}"},
        )
        for rank in range(4)
    ]
    with (tmp_path / "errors").open("w") as errors:
        processes = [
            subprocess.Popen(command + more, cwd=tmp_path, env=os.environ | env, stderr=errors)
            for more, env in runs
        ]
    try:
        assert [process.wait(150) for process in processes] == [0] * 5
    finally:
        for process in processes:
            process.kill()
        print(said := (tmp_path / "errors").read_text())
    assert "without CUDA graphs" not in said
    one, four = (
        [json.loads(line) for line in (tmp_path / out / "metrics.jsonl").read_text().splitlines()]
        for out in ("one", "four")
    )
    assert [line["rewards"] for line in four] == [line["rewards"] for line in one]
    assert max(line["logprob_gap"] for line in four) < 1e-4


def test_graphs_in_fp32_read_no_scratch_of_an_earlier_call():
    model, prompts = build("glm", "cuda", pack="all"), [[5, 6, 7]]
    sampler = EmbeddedSampler(model, scratch_gb=1)
    for version in (1, 2):
        clutter = [torch.full((n,), torch.nan, device="cuda") for n in range(100, 20_000, 100)]
        update(model, version)
        sampler.publish(version)
        assert gaps(model, prompts, sampler.sample(prompts, 2, Sampling(5, frozenset()), 0)).max() < 3e-5
        del clutter


def test_graphs_sample_under_truncation_as_the_trainer_scores():
    model, oracle, prompt = build("qwen3_moe", "cuda"), build("qwen3_moe", "cpu"), random_tokens(5).tolist()
    sampler = EmbeddedSampler(model)
    [[rollout]] = sampler.sample([prompt], 1, Sampling(12, frozenset(), 0.1, top_k=9, top_p=0.7), 0)
    with torch.no_grad():
        hidden = oracle(oracle.context(TokenTree([prompt + rollout.tokens[:-1]])))[len(prompt) - 1 :]
        scores = oracle.score(hidden, torch.tensor(rollout.tokens), 0.1, False, Truncation(9, 0.7))
    assert sampler.engine.runner.graphs.captured and scores.log_kept.max() < -0.01
    assert list(rollout.logprobs) == pytest.approx(scores.logprobs.tolist(), abs=1e-3)


@pytest.mark.parametrize(("name", "changes"), [("qwen3_moe", WIDE), ("qwen3_5_moe_text", WIDE_SHARED)])
def test_under_graphs_the_kept_routes_are_the_models_and_the_trainer_takes_them(name, changes):
    model, prompts = (
        build(name, "cuda", "bf16", changes, "experts"),
        [random_tokens(n).tolist() for n in (3, 700)],
    )
    (sampler := EmbeddedSampler(model)).engine.keep_routes()
    groups = sampler.sample(prompts, 6, Sampling(40, frozenset()), 0)
    assert sampler.engine.runner.graphs.captured
    pairs = [(prompt, rollout) for prompt, group in zip(prompts, groups, strict=True) for rollout in group]
    sampled = torch.tensor([p for _, rollout in pairs for p in rollout.logprobs])

    def gap(routes):
        examples = [Example(prompt, rollout.tokens, routes(rollout)) for prompt, rollout in pairs]
        scores = [batch.score().logprobs for batch in micro_batches(model, examples, 4096)]
        sum(map(torch.sum, scores)).backward()
        return (torch.cat(scores).cpu() - sampled).abs().mean()

    assert gap(lambda rollout: rollout.routes) < 1.2 * gap(lambda _: None)
    (prompt, rollout), layer = pairs[-1], max(model.architecture.experts.layers)
    (context := model.context(TokenTree([prompt + rollout.tokens[:-1]]))).chosen = {}
    model(context)
    own = context.chosen[layer][: len(rollout.routes)].sort().values.cpu().numpy()
    assert (own == np.sort(rollout.routes[:, layer])).all(1).mean() > 0.9
