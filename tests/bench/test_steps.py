"""`nibble bench steps` on a tiny shape, on whatever device is here. No time is asserted."""

import json
import re
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from tiny_families import FAMILIES, SIZES
from torch.nn.functional import scaled_dot_product_attention

from nibble.bench import steps
from nibble.bench.steps import measure, rl, sampling, torch_flash, with_batching, with_transformers, workload
from nibble.bench.steps.floor import Tally
from nibble.errors import Refusal
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler


@pytest.fixture
def shape(tmp_path, monkeypatch):
    config = (
        SIZES
        | FAMILIES["qwen3_moe"]
        | {"mlp_only_layers": [], "max_position_embeddings": 1024, "tie_word_embeddings": False}
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(workload, "ONE_GPU", replace(workload.ONE_GPU, sequences=2, length=16))
    monkeypatch.setitem(workload.COPY_BYTES, "cpu", 2**20)
    for name, value in {
        "SHORT": 2,
        "LONG": 6,
        "ROUNDS": 1,
        "BATCH_SLOTS": 4,
        "REQUESTS": 8,
        "SPREAD": (2, 9),
    }.items():
        monkeypatch.setattr(sampling, name, value)
    return tmp_path


def test_the_floor_is_that_of_a_case_worked_out_on_paper(shape):
    opened = workload.open_shape(str(shape), None, (), ("lora.rank=16", "lora.experts=each"))
    with opened.model() as model:
        tally, sampler, size = Tally(opened.setup), EmbeddedSampler(model), model.dtype.itemsize
        short, long = (
            tally.count(
                sampler.engine, lambda n=n: sampler.sample([[5] * 10], 2, Sampling(n, frozenset(), 0.0), 0)
            )
            for n in (1, 2)
        )
    # One step of two greedy twins: 3 of 8 experts in 2 layers, and 11 positions each, of which they share 9.
    assert (long - short).tolist() == [1, 6, 22, 13, 2, 0, 0]  # No layer has a window.
    expert = 3 * (64 * 32 * 9 // 16 + 4 + 16 * (64 + 32) * size)
    layer = 2 * (2 * 64 * 64 + 2 * 32 * 64) + size * (2 * 64 + 2 * 16 + 8 * 64)
    read = 6 * expert + 2 * layer + 2 * 320 * 64 + size * 64 + 22 * 2 * 64 * size
    assert tally.figures(long - short, 11, rate=1e3)["floor_ms"] == read


@pytest.mark.parametrize("tied", [False, True])
def test_the_timed_rows_touch_as_many_experts_as_independent_ones_would(shape, tied):
    config = json.loads((shape / "config.json").read_text()) | {"tie_word_embeddings": tied}
    (shape / "config.json").write_text(json.dumps(config | {"num_experts": 64, "num_local_experts": 64}))
    opened = workload.open_shape(str(shape), None, ())
    with opened.model() as model, sampling.independent_rows(model) as independent:
        tally, sampler = Tally(opened.setup), EmbeddedSampler(model)
        counts = tally.count(sampler.engine, lambda: sampler.sample([[5, 6]], 16, independent(16), 0))
    assert tally.figures(counts, 18, 1)["experts_touched"] == pytest.approx(1 - (61 / 64) ** 16, abs=0.07)


def test_the_record_has_nibble_beside_its_peers(nibble, shape):
    printed = nibble("bench", "steps", "--shape", shape, "--rows", 8, "--out", shape / "steps.json")
    record = json.loads((shape / "steps.json").read_text())
    [drawn], [trained] = record["sampling"], record["training"]
    assert drawn["rows"] == 8 and drawn["floor_ms_with_prompts_once"] < drawn["floor_ms"]
    assert (
        list(drawn["peers"]) == ["transformers", "transformers-batching"]
        and trained["peers"]["transformers+peft"]["tokens_per_second"] > 0
    )
    assert [row["sampler"] < row["next_adapter"] for row in record["agreement"]] == [True, True]
    assert drawn["lora"] == trained["lora"] == {"rank": 8, "experts": "shared-outer"}
    assert trained["peers"]["transformers+peft"]["lora"] == {"rank": 8, "experts": "each"}
    assert "times the floor" in printed and "uneven lengths" in printed
    nibble("bench", "steps", "--shape", shape, "--part=training", "--no-peers", "--out", shape / "steps.json")
    again = json.loads((shape / "steps.json").read_text())
    assert again["sampling"] == [drawn] and [entry["peers"] for entry in again["training"]] == [{}]


def test_one_peer_can_be_timed_alone(nibble, shape):
    arguments = "bench", "steps", "--shape", shape, "--rows=8", "--layers=1", "--part=sampling"
    with pytest.raises(Refusal, match=r"transformers-batching, transformers.peft.*not 'vllm'"):
        next(measure([str(shape)], ["sampling"], (), 1, ["vllm"]))
    nibble(*arguments, "--peer=transformers-batching", "--out", out := shape / "steps.json")
    assert list(json.loads(out.read_text())["sampling"][0]["peers"]) == ["transformers-batching"]


def test_a_peer_that_fails_is_recorded_with_its_reason_and_the_others_still_run(nibble, shape, monkeypatch):
    def fail(error, *_):
        raise error

    monkeypatch.setattr(with_transformers, "sample", partial(fail, torch.OutOfMemoryError()))
    monkeypatch.setattr(with_batching, "sample", partial(fail, ValueError("no such layer\nin this model")))
    out = shape / "steps.json"
    printed = nibble("bench", "steps", "--shape", shape, "--rows", 8, "--layers", 1, "--out", out)
    [drawn], [trained] = (json.loads(out.read_text())[table] for table in ("sampling", "training"))
    assert drawn["peers"] == {"transformers": None} and trained["peers"]["transformers+peft"]
    assert drawn["failed_peers"] == {"transformers-batching": "ValueError: no such layer"}
    assert "transformers-batching failed: ValueError: no such layer" in printed


def attend_plainly(q, k, v, starts_q, starts_k, _q, _k, _dropout, causal, _debug, scale):
    """Stands in on a CPU for torch's FlashAttention, whose mask ends at each row's last key."""
    out = torch.zeros_like(q)
    for (a, b), (c, d) in zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True):
        seen = torch.ones(b - a, d - c, dtype=torch.bool).tril(d - c - (b - a)) if causal else None
        heads_first = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        out[a:b] = scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True).transpose(
            0, 1
        )
    return [out]


def test_continuous_batching_with_torchs_flash_attention_chooses_the_models_best_tokens(shape, monkeypatch):
    opened = workload.open_shape(str(shape), None, (), ["model.dtype=bf16"])
    model, [prompt] = with_transformers.build(opened), opened.tokens(1, 12)
    for layer in model.model.layers:  # So that attention decides the tokens.
        layer.self_attn.o_proj.weight.data *= 200
    if model.device.type == "cpu":
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", attend_plainly)
    with torch_flash.lent_to(model):
        outputs, attention = with_batching.generate(
            model, [prompt], 6, do_sample=False, temperature=None, top_k=None
        )
    assert len(outputs) == 8 and attention == "flash_attention_2"
    ids = torch.tensor([prompt + output.generated_tokens for output in outputs], device=model.device)
    logits = model(ids).logits[:, 11:-1].float()
    assert (logits.max(2).values - logits.gather(2, ids[:, 12:, None])[..., 0]).max() < 0.03


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("unsloth"), reason="Unsloth needs an older TRL than `peers` has")
def test_unsloth_is_timed_in_its_own_process(nibble, shape):
    nibble("bench", "steps", "--shape", shape, "--part=training", "--out", shape / "steps.json")
    timed = json.loads((shape / "steps.json").read_text())["training"][0]["peers"]["unsloth"]
    assert timed["tokens_per_second"] > 0 and timed["lora_parameters"] >= 2 * 8 * 8 * (64 + 64 + 32 + 64)


def test_entries_that_named_no_lora_are_given_the_one_that_they_had():
    older = [{"shape": "qwen3-30b"}, {"shape": "qwen3-30b", "set": ["lora.rank=4"]}, {"shape": "glm52"}]
    newer = {"shape": "gemma4-26b", "lora": {"rank": 8, "experts": "shared-outer"}}
    empty = {"card": None, "commit": "a"} | {table: [] for table in steps.TABLES + steps.LATER_TABLES}
    kept = steps.added_to(empty | {"training": [*older, newer]}, empty)["training"]
    assert [tuple(entry["lora"].values()) for entry in kept] == [
        (16, "each"),
        (4, "each"),
        (64, "shared-outer"),
        (8, "shared-outer"),
    ]


def test_a_new_entry_replaces_only_the_one_with_its_lora():
    each, shared = ({"shape": "a", "lora": {"rank": 8, "experts": kind}} for kind in ("each", "shared-outer"))
    empty = {"card": None, "commit": "a"} | {table: [] for table in steps.TABLES + steps.LATER_TABLES}
    newer = empty | {"training": [shared | {"commit": "b"}]}
    kept = steps.added_to(empty | {"training": [each, shared]}, newer)["training"]
    assert [(entry["lora"]["experts"], entry["commit"]) for entry in kept] == [
        ("shared-outer", "b"),
        ("each", "a"),
    ]


def test_a_hybrid_is_timed_and_its_floor_reads_and_writes_each_rows_state(nibble, shape):
    config = SIZES | FAMILIES["qwen3_5_moe_text"] | {"max_position_embeddings": 1024}
    (shape / "config.json").write_text(json.dumps(config))
    printed = nibble("bench", "steps", "--shape", shape, "--rows", 8, "--layers", 2)
    assert "times the floor" in printed and "SFT of 2 x 16" in printed and "transformers" in printed
    tally = Tally(workload.open_shape(str(shape), None, ()).setup)
    one, three = (
        tally.figures(torch.tensor([1.0, 0, 0, 0, rows, 0, 0]), 11, 1e3)["floor_ms"] for rows in (1, 3)
    )
    assert (
        three - one == 2 * 2 * 2 * (3 * 96 + 4 * 8 * 16) * 4
    )  # Rows, both ways, layers, a tail and matrices.


@pytest.mark.slow
def test_gpt_oss_is_timed_beside_transformers_with_peft(nibble, shape):
    config = SIZES | FAMILIES["gpt_oss"] | {"max_position_embeddings": 1024}
    (shape / "config.json").write_text(json.dumps(config))
    nibble("bench", "steps", "--shape", shape, "--rows", 8, "--out", shape / "steps.json")
    record = json.loads((shape / "steps.json").read_text())
    assert record["training"][0]["peers"]["transformers+peft"]["tokens_per_second"] > 0
    assert record["sampling"][0]["peers"]["transformers"] is not None
    assert [row["sampler"] < row["next_adapter"] for row in record["agreement"]] == [True, True]


def test_one_rank_of_a_layout_is_timed_with_its_peers_absent(nibble, shape, monkeypatch):
    layout = {"model": {"parallel": {"tp": 2, "ep": 2, "etp": 2}}, "lora": {"experts": "shared-outer"}}
    monkeypatch.setattr(workload, "ONE_GPU", replace(workload.ONE_GPU, settings=layout))
    printed = nibble("bench", "steps", "--shape", shape, "--rows", 8)
    assert "sampling 8 rows" in printed and "SFT of 2 x 16" in printed and "transformers" not in printed


def test_variants_start_from_one_adapter_and_a_small_gpu_recomputes_or_does_not_fit(nibble, shape):
    out, variants = shape / "steps.json", ("model.deterministic=true micro_batch_tokens=16", "card_gb=2.0001")
    arguments = ("bench", "steps", "--shape", shape, "--part=training", "--no-peers", "--out", out)
    printed = nibble(*arguments, "--set=model.dtype=fp32", *(f"--variant={words}" for words in variants))
    [plain], [cut, small] = (json.loads(out.read_text())[table] for table in ("training", "variants"))
    assert cut["first_grad_norm"] == pytest.approx(plain["first_grad_norm"], rel=1e-4)
    assert cut["planned_peak_gb"] <= plain["planned_peak_gb"] and cut["lora"] == plain["lora"]
    assert (cut["recomputed_layers"], small["recomputed_layers"]) == (0, 2)
    assert "with card_gb=2.0001: does not fit" in printed
    assert "x aten::" in nibble(*arguments, "--profile")
    assert [row.get("set") for row in json.loads(out.read_text())["training"]] == [None, ["model.dtype=fp32"]]


@pytest.mark.slow
def test_rl_runs_on_a_checkpoint_of_random_weights(nibble, shape, monkeypatch):
    monkeypatch.setattr(rl, "SETTINGS", rl.SETTINGS | {"groups": 2, "max_tokens": 8})
    printed = nibble("bench", "steps", "--shape", shape, "--part", "rl", "--part", "trl")
    assert printed.count("RL step") == 3
    assert re.search(r"TRL's GRPO, a step of 16 x 8 tokens: [\d.]+ s", printed)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--part", "all"), "--part takes"),
        (("--rows", 12), "multiples of 8"),
        (("--shape=qwen3-30b", "--layers=1", "--variant=lora.rank=4"), "--variant takes"),
        (("--shape=qwen3-30b", "--layers=1", "--variant=card_gb=x"), "needs a number"),
        (("--part=rl", "--profile"), "need --part training"),
    ],
)
def test_bad_input_is_refused_with_its_cause(nibble, arguments, cause):
    with pytest.raises(Refusal, match=cause):
        nibble("bench", "steps", *arguments)
