import json

import pytest

from nibble.errors import Refusal
from nibble.model.settings import LoraSettings
from nibble.sampling.sglang.flags import server_flags
from nibble.sampling.sglang.settings import SglangSettings


def flags_of(model, **lora):
    return server_flags(model, LoraSettings(**lora), SglangSettings(cards=(2, 3)))


def test_a_bf16_base_is_not_declared_packed(glm):
    flags = flags_of(glm)
    assert not {"--quantization", "--moe-runner-backend", "--experts-shared-outer-loras"} & set(flags)
    assert flags[flags.index("--tp-size") + 1] == "2"


def test_keys_that_transformers_leaves_out_are_supplied(glm):
    flags = flags_of(glm)
    supplied = json.loads(flags[flags.index("--json-model-override-args") + 1])
    assert supplied == {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def test_what_sglang_cannot_serve_is_refused(glm, packed_glm, nibble, tmp_path):
    with pytest.raises(Refusal, match=r"kv_b_proj.*--pack experts"):
        flags_of(packed_glm)
    nibble("quantize", glm, tmp_path / "other", "--format", "compressed-tensors", "--pack", "experts")
    with pytest.raises(Refusal, match="--format modelopt"):
        flags_of(tmp_path / "other")
    with pytest.raises(Refusal, match=r"lora\.targets has only some"):
        flags_of(glm, targets=("down_proj",))
