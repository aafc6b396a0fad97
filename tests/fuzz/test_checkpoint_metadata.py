import json
import shutil

import pytest
import torch

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import Adapter, load_adapter, save_adapter
from nibble.errors import Refusal
from nibble.model.families import read_architecture


def mutations(fuzz, file):
    """The file's bytes with its JSON changed or damaged. A safetensors file keeps its values."""
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    text = content if file.suffix == ".json" else content[8:end]
    texts = fuzz.changed(json.loads(text)).map(json.dumps).map(str.encode) | fuzz.damaged(text)
    return texts, lambda new: new if text is content else len(new).to_bytes(8, "little") + new + content[end:]


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", "*.safetensors"])
def test_a_changed_checkpoint_opens_or_is_refused(fuzz, packed_glm, tmp_path, name):
    folder = shutil.copytree(packed_glm, tmp_path / "model")
    file = min(folder.glob(name))
    texts, as_file = mutations(fuzz, file)

    @fuzz.check(texts)
    def _(text):
        file.write_bytes(as_file(text))
        if checkpoint := fuzz.read_or_refuse(Checkpoint.open, folder):
            assert all(extent >= 0 for name in checkpoint.names for extent in checkpoint.shape(name))


def test_a_changed_index_opens_or_is_refused(fuzz, glm, tmp_path):
    shutil.copy(glm / "config.json", tmp_path)
    shutil.copy(glm / "model.safetensors", tmp_path / "shard.safetensors")
    names = set(Checkpoint.open(glm).names)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "shard.safetensors"}}))

    @fuzz.check(mutations(fuzz, index)[0])
    def _(text):
        index.write_bytes(text)
        if checkpoint := fuzz.read_or_refuse(Checkpoint.open, tmp_path):
            assert set(checkpoint.names) == names


@pytest.mark.parametrize(("name", "sharers"), [("*.json", 2), ("*.safetensors", 2), ("*.safetensors", 1)])
def test_a_changed_adapter_loads_or_is_refused(fuzz, tmp_path, name, sharers):
    factors = {
        "model.layers.0.mlp.experts.up_proj": (torch.ones(sharers, 2, 4), torch.ones(2, 4, 2)),
        "model.layers.0.self_attn.o_proj": (torch.ones(2, 4), torch.ones(4, 2)),
    }
    save_adapter(tmp_path / "adapter", Adapter(2, 4.0, "base", factors))
    [file] = (tmp_path / "adapter").glob(name)
    texts, as_file = mutations(fuzz, file)

    @fuzz.check(texts)
    def _(text):
        file.write_bytes(as_file(text))
        if adapter := fuzz.read_or_refuse(load_adapter, tmp_path / "adapter"):
            assert isinstance(adapter.base, str)
            assert all(a.shape[-2] == b.shape[-1] == adapter.rank for a, b in adapter.factors.values())


def test_a_changed_config_describes_whole_shapes_or_is_refused(fuzz, glm):
    @fuzz.check(fuzz.changed(json.loads((glm / "config.json").read_bytes())))
    def _(config):
        if architecture := fuzz.read_or_refuse(read_architecture, config):
            extents = [extent for weight in architecture.weights.values() for extent in weight.shape]
            assert all(type(extent) is int and extent > 0 for extent in extents)


@pytest.mark.parametrize(
    "change",
    [{"kv_lora_rank": None}, {"hidden_size": 0}, {"num_hidden_layers": 10**9}, {"rms_norm_eps": "1"}],
)
def test_an_impossible_size_is_refused(glm, change):
    with pytest.raises(Refusal, match="does not describe"):
        read_architecture(json.loads((glm / "config.json").read_bytes()) | change)


def test_an_index_that_names_an_impossible_file_is_refused(glm, tmp_path):
    shutil.copy(glm / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "9" * 300}}))
    with pytest.raises(Refusal, match="too long"):
        Checkpoint.open(tmp_path)


def test_an_adapter_with_damaged_metadata_is_refused(tmp_path):
    factors = {"model.layers.0.mlp.experts.up_proj": (torch.ones(1, 2, 4), torch.ones(2, 4, 2))}
    save_adapter(tmp_path / "adapter", Adapter(2, 4.0, "base", factors))
    [file] = (tmp_path / "adapter").glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace(b'"pt"', b"true"))
    with pytest.raises(Refusal, match="damaged header"):
        load_adapter(tmp_path / "adapter")
