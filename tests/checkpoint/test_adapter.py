import json
import resource
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from nibble.checkpoint.adapter import Adapter, load_adapter, save_adapter
from nibble.errors import Refusal

EXPERTS = "base_model.model.model.layers.1.mlp.experts"


@pytest.mark.parametrize("experts", ["each", "shared", None])
def test_an_adapter_comes_back_and_its_bytes_depend_on_its_content_alone(make_adapter, tmp_path, experts):
    adapter = make_adapter(experts)
    save_adapter(tmp_path / "a", adapter)
    save_adapter(tmp_path / "b", replace(adapter, factors=dict(reversed(adapter.factors.items()))))
    loaded = load_adapter(tmp_path / "a")
    assert (loaded.rank, loaded.alpha, loaded.base) == (4, 8.0, "base")
    torch.testing.assert_close(loaded.factors, adapter.factors, rtol=0, atol=0)
    a, b = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b


def test_shared_factors_are_never_in_the_file_that_peft_opens(make_adapter, tmp_path):
    save_adapter(tmp_path / "a", make_adapter("each"))
    save_adapter(tmp_path / "a", make_adapter("shared"))
    assert [file.name for file in (tmp_path / "a").glob("*.safetensors")] == [
        "adapter_shared_outer.safetensors"
    ]


@pytest.mark.parametrize("rank_stabilized", [False, True])
def test_what_peft_saves_gives_pefts_update(glm, tmp_path, rank_stabilized):
    config = LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False, use_rslora=rank_stabilized)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(glm, dtype=torch.float32), config)
    model.save_pretrained(tmp_path)
    adapter = load_adapter(tmp_path)
    assert len(adapter.factors) == 2
    for module, (a, b) in adapter.factors.items():
        expected = model.base_model.model.get_submodule(module).get_delta_weight("default")
        torch.testing.assert_close(adapter.alpha / adapter.rank * b @ a, expected)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": "4"}, {}, "positive whole r"),
        ({"r": 8}, {}, "not factors of LoRA rank 8"),
        ({}, {f"{EXPERTS}.2.up_proj.lora_B.weight": None}, "lora_B of expert 2 of .*up_proj is missing"),
        ({}, {f"{EXPERTS}.2.up_proj.lora_B.weight": torch.ones(9, 4)}, "differs in shape"),
        ({}, {f"{EXPERTS}.2.up_proj.lora_B.weight": torch.full((48, 4), torch.nan)}, "up_proj.lora_B .* NaN"),
        ({}, {f"{EXPERTS}.base_layer.lora_A.weight": torch.ones(16, 64)}, "fused experts"),
        ({}, {"lm_head.weight": torch.ones(4, 4)}, "lm_head.weight .* not a LoRA factor"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused(make_adapter, tmp_path, settings, tensors, cause):
    save_adapter(tmp_path / "a", make_adapter())
    config, weights = tmp_path / "a/adapter_config.json", tmp_path / "a/adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({k: v.clone() for k, v in (load_file(weights) | tensors).items() if v is not None}, weights)
    with pytest.raises(Refusal, match=cause):
        load_adapter(tmp_path / "a")


def test_a_later_format_is_refused(make_adapter, tmp_path):
    save_adapter(tmp_path / "a", make_adapter("shared"))
    file = tmp_path / "a/adapter_shared_outer.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"format_version":"1"', b'"format_version":"2"'))
    with pytest.raises(Refusal, match="format version 2"):
        load_adapter(tmp_path / "a")


def test_saving_replaces_neither_other_files_nor_a_good_adapter_by_a_broken_one(make_adapter, tmp_path):
    save_adapter(tmp_path / "a", make_adapter())
    with pytest.raises(Refusal, match="something other than an adapter"):
        save_adapter(tmp_path, make_adapter())
    with pytest.raises(Refusal, match="NaN"):
        save_adapter(tmp_path / "a", make_adapter(size=torch.nan))
    torch.testing.assert_close(load_adapter(tmp_path / "a").factors, make_adapter().factors)


def test_a_save_that_fails_names_the_file_and_keeps_the_last(make_adapter, tmp_path):
    save_adapter(tmp_path / "a", make_adapter())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as failure:
            save_adapter(tmp_path / "a", make_adapter(size=1.0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.filename == str(tmp_path / "a/adapter_model.safetensors")
    torch.testing.assert_close(load_adapter(tmp_path / "a").factors, make_adapter().factors)


def test_a_save_takes_no_more_tensor_operations_for_more_experts(tmp_path):
    """Each of them gives up the GIL, and waits to get it back from the thread that trains."""

    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    def calls(experts):
        pair = torch.randn(experts, 2, 8), torch.randn(experts, 4, 2)
        with Count() as count:
            save_adapter(tmp_path / "a", Adapter(2, 2, "", {"model.layers.1.mlp.experts.up_proj": pair}))
        stored = load_file(tmp_path / "a/adapter_model.safetensors")
        assert stored[f"{EXPERTS}.{experts - 1}.up_proj.lora_B.weight"].equal(pair[1][-1])
        return count.calls

    assert calls(256) == calls(2)
