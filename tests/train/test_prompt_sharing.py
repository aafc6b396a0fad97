"""A group that outgrows a micro-batch, against its sequences taken apart."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from made_up_models import CONFIGS, made_up, worst_error
from tiny_models import random_tokens

from nibble.data.template import Example
from nibble.model.recompute import Savings
from nibble.ops.attend.blocks import blocks_of
from nibble.ops.tree import TokenTree
from nibble.sampling import Rollout
from nibble.tasks import Prompt, Score
from nibble.train.batches import micro_batches
from nibble.train.budget import Budget
from nibble.train.optimizer import Optimizer
from nibble.train.passes import summed
from nibble.train.prompt_sharing import group_batches
from nibble.train.rl.trajectory import Group
from nibble.train.rl.update import Policy
from nibble.train.settings import RlSettings
from nibble.train.trainer import Trainer

QUICK = ("qwen3_5_moe_text", "glm_moe_dsa", "nemotron_h", "deepseek_v4", "gemma4_text")


def group(prompt=18, answers=(3, 9, 4, 5, 13), seed=0):
    """The third and the fourth answer begin alike, and the last has a stretch with no loss."""
    first, *rows = random_tokens(1 + len(answers) + seed, max(prompt, *answers)).tolist()[seed:]
    rows[3][:2] = rows[2][:2]
    masks = [*[None] * (len(answers) - 1), [not 2 < n < 7 for n in range(answers[-1])]]
    return [
        Example(first[:prompt], row[:length], mask=mask)
        for row, length, mask in zip(rows, answers, masks, strict=True)
    ]


def shared(model, groups, tokens):
    return group_batches(model, groups, tokens, Budget(Optimizer(model, RlSettings())))


def results(model, batches, count):
    logprobs = torch.zeros(count, device=model.ranks.device)
    weights = torch.linspace(0.5, 1.5, count, device=model.ranks.device)

    def share(batch):
        scores = batch.score(0.8)
        logprobs[batch.span] = scores.logprobs.detach()
        return (0.3 * scores.entropy - scores.logprobs) @ weights[batch.span]

    model.zero_grad()
    summed(model, batches, share)
    return {"logprobs": logprobs} | {name: held.parameter.grad for name, held in model.trainable.items()}


def apart_and_shared(model, groups, tokens, savings=None):
    examples = [example for each in groups for example in each]
    count, batches = sum(example.trained for example in examples), shared(model, groups, tokens)
    assert sum(bool(batch.sharing and batch.sharing.skipped) for batch in batches) > 1
    expected = results(model, micro_batches(model, examples, 1), count)
    model.recompute_plan = savings and (lambda _: savings)
    return expected, results(model, batches, count)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CONFIGS]
)
def test_scores_and_gradients_are_those_of_the_sequences_apart(name):
    """Half of the layers are recomputed."""
    model = made_up(CONFIGS[name])
    expected, found = apart_and_shared(model, [group()], 20, Savings(model.architecture.layers // 2))
    assert worst_error(found, expected) < 1e-4


@pytest.mark.parametrize("name", ["glm5_next", "glm_moe_dsa"])
def test_a_prompt_shorter_than_a_convolution_and_a_leader_too_short_for_its_indexer(name):
    examples = group(3, (1, 12, 3, 4, 9))
    expected, found = apart_and_shared(made_up(CONFIGS[name]), [examples], 3)
    assert worst_error(found, expected) < 1e-4


def test_followers_replay_the_routes_of_their_own_tokens():
    def routed(example):
        tokens_T11 = np.array([*example.prompt, *example.completion[:-1]])[:, None, None]
        return replace(example, routes=(tokens_T11 + np.arange(layers)[:, None] + [0, 1]) % experts.count)

    model = made_up(CONFIGS["glm_moe_dsa"])
    layers, experts = model.architecture.layers, model.architecture.experts
    expected, found = apart_and_shared(model, [list(map(routed, group()))], 20)
    assert (
        worst_error(found, expected) < 1e-4 < worst_error(apart_and_shared(model, [group()], 20)[1], expected)
    )


def test_whole_chunks_of_a_long_prompts_queries_are_skipped():
    model = made_up(CONFIGS["glm_moe_dsa"] | {"max_position_embeddings": 1024})
    expected, found = apart_and_shared(model, [group(140)], 12)
    assert worst_error(found, expected) < 1e-4


def test_fused_attention_visits_no_earlier_block_for_the_prompts_queries():
    partial, full = blocks_of(TokenTree([[0] * 16]), 4, first_query=8)
    assert (partial + 2 * full).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [2, 2, 1, 0], [2, 2, 2, 1]]


def test_the_layers_see_each_prompt_once_and_the_head_only_the_tokens_with_a_loss():
    model, seen, scored = made_up(CONFIGS["qwen3_moe"]), [], []
    small = group(4, (2, 2, 3, 3, 1), seed=2)
    groups, score = [group(), small, group(seed=1)], model.score
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].x)))
    model.score = lambda hidden, *others: scored.append(len(hidden)) or score(hidden, *others)
    trained = sum(example.trained for each in groups for example in each)
    results(model, batches := shared(model, groups, 20), trained)
    assert [batch.sharing and batch.sharing.leads for batch in batches] == [True, False, False] * 2 + [None]
    # A leader has 18 + 2. Followers have the prompt's last token, and 8 + 3 + 4 - 2 or 12. The small group
    # has 4 + 1 + 1 + 2 + 2 - 2. Two answers that begin alike are scored together for those two tokens.
    assert seen == [20, 14, 13] * 2 + [8] and sum(scored) == trained - 3 * 2


def test_a_group_that_fits_or_that_shares_little_is_cut_as_any_examples_are():
    model, groups = made_up(CONFIGS["llama"]), [group(), group(seed=1), group(2, (30, 30, 30, 30, 30))]
    plain = micro_batches(model, [example for each in groups for example in each], 60)
    assert [(b.span, b.sharing) for b in shared(model, groups, 60)] == [(b.span, None) for b in plain]


def updated(tokens, model=None, **settings):
    """With no momentum, Adam's average is the gradient."""
    model, groups = model or made_up(CONFIGS["qwen3_5_moe_text"]), []
    for examples in (group(), group(answers=(9, 9, 8, 8, 9, 7, 9), seed=1)):
        rollouts = [Rollout(list(e.completion), [-5.0] * len(e.completion)) for e in examples]
        scores, count = [Score(n % 3, False, "") for n in range(len(examples))], len(examples)
        answers = rollouts, [""] * count, scores, [False] * count
        groups.append(Group.of_answers(Prompt("p", ()), examples[0].prompt, *answers))
    settings = RlSettings(micro_batch_tokens=tokens, betas=(0, 0), clip_grad=1e9, **settings)
    trainer = Trainer(Optimizer(model, settings))
    metrics = Policy(trainer, settings).update(1, groups)
    averages = {name: x for name, x in trainer.optimizer.tensors().items() if name.endswith("exp_avg")}
    found = {
        name: torch.tensor(metrics[name]) for name in metrics if name.endswith(("norm", "loss", "step_kl"))
    }
    return found | {name: model.ranks.assemble(*x) for name, x in averages.items()}


def test_an_update_gives_each_terms_gradient_as_in_one_micro_batch():
    found, expected = (updated(tokens, entropy_bonus=0.1, lr=1e-3) for tokens in (16, 4096))
    assert "entropy_grad_norm" in found and worst_error(found, expected) < 1e-3


def test_a_leaders_recomputed_layers_drop_what_they_dropped_before_its_followers():
    found, expected = (
        updated(16, made_up(CONFIGS["llama"], lora={"dropout": 0.3}, recompute=again), max_step_kl=None)
        for again in (True, False)
    )
    assert worst_error(found, expected) < 1e-4


def test_when_memory_runs_out_in_a_follower_the_step_is_taken_again_with_no_sharing(capsys):
    model, calls = made_up(CONFIGS["qwen3_5_moe_text"]), iter(range(1000))

    def fail_once(*_):
        if next(calls) == 2:
            raise torch.OutOfMemoryError

    model.blocks[1].register_forward_pre_hook(fail_once)
    assert worst_error(updated(16, model, max_step_kl=None), updated(4096, max_step_kl=None)) < 1e-4
    assert "each micro-batch by itself" in capsys.readouterr().err


def on_ranks(rank, folder, expected):
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 4), rank=rank, world_size=4)
    model = made_up(CONFIGS["qwen3_5_moe_text"], parallel={"tp": 2, "ep": 2, "etp": 2}, recomputed_layers=1)
    assert any(batch.sharing for batch in shared(model, [group(answers=(9, 9, 8, 8, 9, 7, 9))], 12))
    found = updated(12, model, max_step_kl=None)
    if rank == 0:
        assert worst_error(found, expected) < 1e-4


@pytest.mark.slow
def test_two_replicas_of_two_tensor_ranks_give_what_one_process_gives(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run([sys.executable, __file__, str(tmp_path)], env=environment, check=True, timeout=600)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "glm_moe_dsa", "gpt_oss"])
def test_on_a_gpu_the_fused_kernels_share_a_prompt(name):
    config, examples = CONFIGS[name] | {"max_position_embeddings": 1024}, group(300, (150, 200, 90, 100, 60))
    count = sum(example.trained for example in examples)
    exact = results(model := made_up(config, "all"), micro_batches(model, examples, 1), count)
    model = made_up(config, "all", device="cuda", fused=True)
    _, found = apart_and_shared(model, [examples], 256, Savings(1))
    assert worst_error(found, exact) < 1e-3


@pytest.mark.gpu
def test_on_a_gpu_in_bf16_a_delta_net_goes_on_from_the_prompts_state():
    config = CONFIGS["qwen3_5_moe_text"] | {"max_position_embeddings": 1024, "num_hidden_layers": 2}
    config["layer_types"], examples = (
        ["linear_attention", "full_attention"],
        group(300, (150, 200, 90, 100, 60)),
    )
    count = sum(example.trained for example in examples)
    exact = results(model := made_up(config, "all"), micro_batches(model, examples, 1), count)
    model = made_up(config, "all", device="cuda", dtype="bf16", fused=True)
    apart, found = apart_and_shared(model, [examples], 256)
    assert worst_error(found, exact) < 2 * worst_error(apart, exact)


@pytest.mark.gpu
def test_on_a_gpu_a_long_shared_prompt_is_as_exact_as_each_sample_apart():
    config = CONFIGS["llama"] | {"max_position_embeddings": 2048, "head_dim": 128}
    examples = group(300, (900, 650, 700, 800, 1000))
    count = sum(example.trained for example in examples)
    exact = results(model := made_up(config), micro_batches(model, examples, 1), count)
    model = made_up(config, device="cuda", dtype="bf16", fused=True)
    usual = worst_error(results(model, micro_batches(model, examples, 1), count), exact)
    assert worst_error(results(model, shared(model, [examples], 512), count), exact) < 2 * usual


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.autograd.set_multithreading_enabled(False):  # Or autograd could not be used after the fork.
        torch.multiprocessing.start_processes(
            on_ranks, (sys.argv[1], updated(4096, max_step_kl=None)), 4, start_method="fork"
        )
