"""The whole configs behind the manual's table, against the descriptions of the same releases."""

import json
import math
import runpy
from pathlib import Path

import pytest

from nibble.memory.setup import read_setup
from nibble.model.families import read_architecture
from nibble.train.settings import SftSettings

PUBLISHED = Path(__file__).with_name("published")
WHOLE = dict(map(json.loads, (PUBLISHED / "whole.jsonl").read_text().splitlines()))
DESCRIBED = {file.stem.replace("--", "/"): file for file in PUBLISHED.glob("*.txt")}
unfolded = runpy.run_path(str(Path(__file__).parents[2] / "docs/make/checkpoints.py"))["unfolded"]


def test_runs_of_layers_unfold_in_lists_and_in_keys():
    folded = {"ignore": ["head", "layers.{0-1,11}.mlp*"], "by": {"layers.{2-3}.up": {"bits": 4}}}
    assert unfolded(folded) == {
        "ignore": ["head", "layers.0.mlp*", "layers.1.mlp*", "layers.11.mlp*"],
        "by": {"layers.2.up": {"bits": 4}, "layers.3.up": {"bits": 4}},
    }


@pytest.mark.parametrize("release", sorted(WHOLE.keys() & DESCRIBED.keys()))
def test_a_whole_config_has_its_first_layer_as_the_description_has_it(tmp_path, release):
    found = []
    for text in (json.dumps(unfolded(WHOLE[release])), DESCRIBED[release].read_text().partition("\n")[0]):
        (tmp_path / "config.json").write_text(text)
        setup = read_setup(str(tmp_path), SftSettings(), 64)
        weights = setup.architecture.weights.items()
        found.append({name: (w.shape, name in setup.packed) for name, w in weights if ".layers.0." in name})
    assert found[0] == found[1] != {}


@pytest.mark.parametrize(
    ("release", "tensors", "values"),
    [
        ("openai/gpt-oss-20b", None, 20_914_757_184),
        ("openai/gpt-oss-120b", None, 116_829_156_672),
        ("RadixArk/Qwen3.8-Flash-Next-NVFP4", 1198, 176_943_899_555),
        ("nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4", 355, None),
        ("deepseek-ai/DeepSeek-V4-Flash-0731", 1199, None),
        ("nvidia/GLM-5.3-Flash-NVFP4", 1246, None),
        ("unsloth/Qwen3.8-27B-NVFP4", 851, None),
    ],
)
def test_a_whole_text_model_adds_up_to_a_listing_of_its_real_files(release, tensors, values):
    """The tensors are counted without scales and routed experts. test_published.py names the listings."""
    architecture = read_architecture(unfolded(WHOLE[release]))
    shapes = [
        *architecture.on_host.values(),
        *(w.shape for w in architecture.weights.values() if not w.experts),
    ]
    routed = sum(w.experts * math.prod(w.shape) for w in architecture.weights.values())
    assert tensors in (None, len(shapes)) and values in (None, routed + sum(map(math.prod, shapes)))


def planned(release, folder):
    (folder / "config.json").write_text(json.dumps(unfolded(WHOLE[release])))
    return read_setup(str(folder), SftSettings(), 64)


def test_where_targets_overlap_the_plan_has_fp8_as_unsloths_files_do(tmp_path):
    assert planned("unsloth/Qwen3.8-27B-NVFP4", tmp_path).packed == {
        f"model.layers.{n}.mlp.{kind}_proj.weight" for n in range(56) for kind in ("gate", "up", "down")
    }


def test_red_hats_deepseek_v4_is_nvidias_model_and_its_targets_are_found_under_vllms_names(tmp_path):
    theirs = planned("RedHatAI/DeepSeek-V4-Flash-NVFP4-FP8", tmp_path)
    assert theirs.architecture == planned("nvidia/DeepSeek-V4-Flash-NVFP4", tmp_path).architecture
    assert theirs.packed == {name for name in theirs.architecture.weights if "experts." in name}
