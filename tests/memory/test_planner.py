import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from nibble.errors import Refusal
from nibble.memory.planner import plan
from nibble.memory.setup import read_setup
from nibble.train.settings import RlSettings, TrainSettings

NODE = ("--tp", 4, "--ep", 4, "--etp", 2)


@pytest.mark.parametrize(
    ("pack", "layouts", "gb"),
    [("none", 1, 192.9), ("experts", 1, 62.6), ("experts", 2, 113.6), ("all", 1, 55.4), ("all", 2, 109.2)],
)
def test_glm52s_weights_are_those_worked_out_on_paper(pack, layouts, gb):
    setup = read_setup("glm52", TrainSettings.load(None, ["model.parallel={tp: 4, ep: 4, etp: 2}"]), 4096)
    weights = plan(setup.repacked(pack).changed("model", layouts=layouts)).weights
    assert weights / 1e9 == pytest.approx(gb, abs=0.05)


@pytest.mark.parametrize(("experts", "billions"), [("each", 30.33), ("shared-outer", 7.77), ("none", 0.13)])
def test_glm52s_lora_costs_16_bytes_a_parameter(experts, billions):
    planned = plan(
        read_setup("glm52", TrainSettings.load(None, ["lora.rank=64", f"lora.experts={experts}"]), 4096)
    )
    state = planned.adapter + planned.gradients + planned.optimizer
    assert state / 16e9 == pytest.approx(billions, abs=0.005)


def test_the_plan_names_the_cards_and_layouts_that_hold_it(nibble):
    lean = ("--pack", "all", "--set", "lora.experts=shared-outer", "--set", "model.recompute=true")
    record = json.loads(nibble("memory", "glm52", *NODE, *lean, "--json"))
    assert record["full_size"] and not record["measured"]
    assert record["weights_gb"] < 56 < record["peak_gb"] == pytest.approx(sum(record["parts_gb"].values()))
    assert record["cards"] == ["H100", "H200", "B200"]
    assert next(row["ranks"] for row in record["leanest_layouts"] if "H100" in row["cards"]) == 8


def test_the_gpu_that_a_plan_fits_by_offloading_the_lora_is_named_among_those_that_hold_it(nibble):
    record = json.loads(nibble("memory", "glm52", "--set", "lora.rank=64", "--json"))
    assert record["peak_gb"] < record["room_gb"] and record["planned_for"] == "H100"
    assert record["gpus_with_offload"] == ["H100", "H200", "B200"]


def test_the_plan_says_what_a_long_chat_keeps_on_the_host_of_each_gpu(nibble):
    lines = nibble("memory", "qwen3.5-35b", "--set=max_length=262144").splitlines()
    [on_host] = [line.split()[3] for line in lines if "for the inputs of" in line]
    rows = {line.split()[0]: line.split() for line in lines if line.startswith(("H100", "B200"))}
    assert rows["H100"][5:] == [on_host, "GB"] and rows["B200"][5:] == []


def test_the_plan_names_the_small_gpus_that_need_offloading_and_each_column_of_a_layout(nibble):
    lines = nibble("memory", "qwen3.5-35b").splitlines()
    assert "With experts in host memory, which a run chooses by itself: 12 GB, 16 GB, 24 GB" in lines
    [at] = [number for number, line in enumerate(lines) if line.startswith("ranks")]
    assert lines[at].index("peak") + 4 == lines[at + 1].index(" GB") + 3


@pytest.mark.parametrize(
    ("options", "card"),
    [
        (("--set=lora.rank=64", "--set=lora.experts=each"), "H100"),
        (("--set=lora.rank=16", "--set=lora.experts=each"), "40 GB"),
        ((), "24 GB"),
        (("--rl", "--set=max_tokens=2048"), "24 GB"),
    ],
)
def test_the_plan_names_the_gpus_that_a_run_fits_by_its_own_choices(nibble, options, card):
    command = ("memory", "qwen3-30b", "--json", *options)
    record = json.loads(nibble(*command))
    assert (record["pack"], record["cards"][0], record["chosen"][0]["recomputed_layers"]) == (
        "experts",
        card,
        48,
    )
    assert record["peak_gb"] <= record["room_gb"]
    [on_h100] = [row for row in record["chosen"] if row["card"] == "H100"]
    assert (record["tokens"], record["recomputed_layers"]) == (
        on_h100["tokens"],
        on_h100["recomputed_layers"],
    )
    assert card not in json.loads(nibble(*command, "--set=model.recompute=false", "--tokens=4096"))["cards"]


@pytest.mark.parametrize(
    "options",
    [["--set=max_length=40960"], ["--rl", "--prompt-tokens=40704"], ["--rl", "--set=max_length=40960"]],
)
def test_every_part_of_a_plan_holds_the_longest_sequence(nibble, options):
    command = ("memory", "qwen3-30b", "--layers=2", "--json", *options)
    record = json.loads(nibble(*command))
    assert record["tokens"] == 40960 - ("--rl" in options) and record["offload_must_be_set"]
    by_hand = json.loads(nibble(*command, f"--tokens={record['tokens']}"))
    assert all(record[key] == by_hand[key] for key in ("chosen", "leanest_layouts", "gpus_with_offload"))


@pytest.mark.parametrize(
    "options", [["--tokens=40961"], ["--set=max_length=40961"], ["--rl", "--prompt-tokens=40705"]]
)
def test_a_plan_says_when_a_length_passes_the_models_positions(nibble, options):
    printed = nibble("memory", "qwen3-30b", "--layers=1", *options)
    assert "40,961 tokens, since the model has 40,960 positions" in printed
    assert ("one sample's cache" in printed) == ("--rl" in options)


def test_no_layout_is_listed_that_needs_more_than_fewer_ranks_do(nibble):
    record = json.loads(
        nibble("memory", "glm52", "--pack=experts", "--set=lora.experts=shared-outer", "--json")
    )
    assert [row["ranks"] for row in record["leanest_layouts"]] == [1, 2, 4, 8, 16, 32]


def test_the_plan_lists_what_a_run_chooses_on_each_card(nibble):
    """The choices for 40 GB and for an H100 are those that `nibble bench steps` recorded."""
    command = ("memory", "qwen3-30b", "--set=lora.rank=16", "--set=lora.experts=each")
    assert re.search(r"\n40 GB +8192 +48 +35.54 GB\n48 GB.*\nH100 +8192 +0 +59.07 GB", nibble(*command))
    fixed = json.loads(nibble(*command, "--tokens=4096", "--set=model.recompute=true", "--json"))["chosen"]
    assert {(row["tokens"], row["recomputed_layers"]) for row in fixed} == {(4096, 48)}


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("pack", ["experts", "all"])
def test_the_checkpoints_packing_is_followed_with_or_without_its_weights(nibble, glm, tmp_path, layout, pack):
    nibble("quantize", glm, tmp_path / "whole", "--format", layout, "--pack", pack, "--rounding=nearest")
    (tmp_path / "bare").mkdir()
    shutil.copy(tmp_path / "whole" / "config.json", tmp_path / "bare")
    found = [
        read_setup(str(folder), TrainSettings(), 1).pack for folder in (glm, *sorted(tmp_path.iterdir()))
    ]
    assert found == ["none", pack, pack]


def test_rl_counts_its_cache_and_the_gradients_that_it_keeps_apart(small):
    def planned(prompt_tokens=0, **settings):
        return plan(replace(read_setup(small, RlSettings(**settings), 64), prompt_tokens=prompt_tokens))

    # 8 prompts, each held once; 4 layers of a latent of 32 and a rotary key of 16; 3 indexers of 16; 2 bytes.
    longer, shorter = (planned(tokens, groups=8, max_tokens=4096) for tokens in (3200, 1600))
    assert longer.peak - shorter.peak == 1600 * 8 * (4 * (32 + 16) + 3 * 16) * 2
    assert planned(None).sampler == 0 < planned(1000).sampler
    assert planned(entropy_bonus=0.1).gradients == 3 * planned().gradients
    assert planned(entropy_bonus=0.1, split_gradients=False).gradients == planned().gradients


def test_planning_imports_no_megatron(small):
    code = f"""import sys, nibble.cli
nibble.cli.app(["memory", {small!r}], standalone_mode=False)
sys.exit(any(name.startswith(("megatron", "transformers")) for name in sys.modules))"""
    assert "planned peak" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--tp", 3), "does not divide the 4 attention heads"),
        (("--layers", 5), "cannot be cut to 5"),
        (("--ep", 0), "model.parallel.ep"),
        (("--layouts", 3), "model.layouts"),
        (("--etp", 8, "--pack", "all"), "inside a block of 16"),
        (("--set", "lora.rnak=8"), "did you mean 'rank'"),
        (("--rl", "--set", "engine.cache_gb=1e-6"), "needs a cache of"),
        (("--out", "."), "is a folder"),
    ],
)
def test_bad_input_is_refused_with_its_cause(nibble, small, arguments, cause):
    with pytest.raises(Refusal, match=cause):
        nibble("memory", small, *arguments)
