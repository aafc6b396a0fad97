import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from transformers import GlmMoeDsaForCausalLM

from nibble.errors import Refusal


def tensors(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


@pytest.fixture
def hub(glm, tmp_path, monkeypatch):
    """Serves the tiny model in many shards under any name. Returns the cache that downloads go to."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    GlmMoeDsaForCausalLM.from_pretrained(glm).save_pretrained(remote, max_shard_size="100KB")
    cache.mkdir()

    def download(name, allow_patterns):
        for file in remote.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache


def test_a_whole_model_is_linked_and_not_copied(nibble, packed_glm, tmp_path):
    nibble("fetch", packed_glm, tmp_path / "model", "--packed", "--layers", 3)
    linked = {file.name: file.readlink() for file in (tmp_path / "model").iterdir()}
    assert linked == {file.name: file for file in packed_glm.iterdir()}


def test_a_cut_is_the_first_layers_and_downloads_only_their_shards(nibble, glm, hub, tmp_path):
    nibble("fetch", "some/glm", tmp_path / "cut", "--layers", 2)
    cut, loading = GlmMoeDsaForCausalLM.from_pretrained(tmp_path / "cut", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    whole = GlmMoeDsaForCausalLM.from_pretrained(glm).state_dict()
    assert cut.state_dict().keys() == {name for name in whole if ".layers.2." not in name}
    assert all(torch.equal(tensor, whole[name]) for name, tensor in cut.state_dict().items())
    shards = set(json.loads((hub / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert {file.name for file in hub.glob("*.safetensors")} < shards


def test_a_cut_of_a_packed_model_keeps_its_bytes(nibble, packed_glm, tmp_path):
    before = (packed_glm / "config.json").read_bytes()
    nibble("fetch", packed_glm, tmp_path / "cut", "--packed", "--layers", 2)
    whole, cut = tensors(packed_glm), tensors(tmp_path / "cut")
    assert cut.keys() == {name for name in whole if ".layers.2." not in name}
    assert all(torch.equal(tensor.float(), whole[name].float()) for name, tensor in cut.items())
    assert "cut: modelopt" in nibble("inspect", tmp_path / "cut")
    assert (packed_glm / "config.json").read_bytes() == before


@pytest.mark.parametrize("flag, cause", [("--packed", "not in NVFP4"), ("--layers=4", "has 3 layers")])
def test_the_wrong_model_is_refused_before_its_weights_come(nibble, hub, tmp_path, flag, cause):
    with pytest.raises(Refusal, match=cause):
        nibble("fetch", "some/glm", tmp_path / "model", flag)
    assert not list(hub.glob("*.safetensors")) and not (tmp_path / "model").exists()


def test_a_packed_model_cannot_pass_for_a_bf16_base(nibble, packed_glm, tmp_path):
    with pytest.raises(Refusal, match="already in NVFP4"):
        nibble("fetch", packed_glm, tmp_path / "base", "--unpacked")
