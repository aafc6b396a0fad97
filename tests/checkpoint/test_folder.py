import json
import shutil
from fnmatch import fnmatch

import httpx
import huggingface_hub
import pytest
import torch

from nibble.checkpoint import Checkpoint, locate, save_weights
from nibble.errors import Refusal
from nibble.system.model_places import require_model

INDEX = "model.safetensors.index.json"


def second_shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def edit_index(folder, **entries):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | entries}))


def test_saved_weights_load_in_safetensors(tmp_path, tensors_of):
    table = torch.arange(12.0).view(3, 4)
    tensors = {"flag": torch.tensor([True]), "a": table, "tied": table, "view": table.T.bfloat16()}
    tensors |= {
        "scalar": torch.tensor(2),
        "empty": torch.ones(0, 3),
        "learnt": torch.ones(2, requires_grad=True),
    }
    save_weights(tmp_path, tensors)
    torch.testing.assert_close(tensors_of(tmp_path), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard_is_named(glm_copy, index):
    shard = second_shard(glm_copy)
    shard.unlink()
    if not index:
        (glm_copy / INDEX).unlink()
    with pytest.raises(Refusal, match=f"{shard.name} is missing"):
        Checkpoint.open(glm_copy)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:40], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data + b"0", "too long"),
        (lambda data: data.replace(b'"shape"', b'"shope"'), "damaged header"),
        (lambda data: data.replace(b'"BF16"', b'"F32" '), "damaged header"),
        (lambda data: b"version 1", "Git LFS"),
    ],
)
def test_a_damaged_shard_is_named(glm_copy, damage, cause):
    shard = second_shard(glm_copy)
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(Refusal, match=f"{shard.name}.*{cause}"):
        Checkpoint.open(glm_copy)


@pytest.mark.parametrize("absolute", [True, False])
def test_an_index_may_not_point_outside_its_folder(glm_copy, absolute):
    outside = glm_copy.parent / "outside.safetensors"
    shutil.copy(second_shard(glm_copy), outside)
    edit_index(glm_copy, extra=str(outside) if absolute else "../outside.safetensors")
    with pytest.raises(Refusal, match=f"{INDEX} points outside.*outside.safetensors"):
        Checkpoint.open(glm_copy)


def test_a_tensor_that_the_index_promises_must_be_there(glm_copy):
    edit_index(glm_copy, extra=second_shard(glm_copy).name)
    with pytest.raises(Refusal, match="extra is not in"):
        Checkpoint.open(glm_copy)


def test_a_pickle_is_not_loaded(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    torch.save({"a.weight": torch.ones(2, 16)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(Refusal, match=r"pytorch_model\.bin is a pickle"):
        Checkpoint.open(tmp_path)


def test_a_folder_needs_a_readable_config(glm_copy):
    (glm_copy / "config.json").write_text("{")
    with pytest.raises(Refusal, match=r"config\.json is not valid JSON"):
        Checkpoint.open(glm_copy)
    (glm_copy / "config.json").unlink()
    with pytest.raises(Refusal, match=r"config\.json is missing"):
        Checkpoint.open(glm_copy)


@pytest.fixture
def hub(glm_copy, tmp_path, monkeypatch):
    """Stands in for the Hub's client, with one repository and a cache of links."""
    (glm_copy / "pytorch_model.bin").write_text("another format")
    cache = tmp_path / "cache"
    cache.mkdir()

    def snapshot_download(name, allow_patterns):
        if name != "someone/glm":
            raise ConnectionError("no such repository\nand more lines")
        for file in glm_copy.iterdir():
            if (
                any(fnmatch(file.name, pattern) for pattern in allow_patterns)
                and not (cache / file.name).exists()
            ):
                (cache / file.name).symlink_to(file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return cache


def test_a_hub_name_fetches_only_what_is_needed(hub, glm):
    assert locate("someone/glm", weights=False) == hub
    assert (hub / "tokenizer.json").exists() and not list(hub.glob("*.safetensors"))
    assert Checkpoint.open("someone/glm").names == Checkpoint.open(glm).names
    assert not (hub / "pytorch_model.bin").exists()


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_bare_name_that_the_hub_turns_down_is_taken_for_a_mistyped_folder(status, tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns):
        answer = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1"))
        raise OSError("Got: None.") from httpx.HTTPStatusError("", request=answer.request, response=answer)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smol").mkdir()
    (tmp_path / "smol/config.json").touch()
    with pytest.raises(Refusal, match=rf"has no such model.*{status}\); did you mean smol\?$"):
        require_model("smoll")


def test_a_name_that_leads_nowhere_is_refused_in_one_line(hub, tmp_path):
    with pytest.raises(Refusal, match=r"someone/else is not a folder.*no such repository$"):
        locate("someone/else")
    with pytest.raises(Refusal, match="there is no folder"):
        locate(tmp_path / "absent")
