import json

import peft
from transformers import AutoModelForCausalLM

import nibble as api
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings
from nibble.sampling.sglang.flags import server_flags
from nibble.sampling.sglang.settings import SglangSettings

ALL = {"targets": "all-linear", "rank": 2}


def test_all_linear_is_pefts_choice_but_for_the_indexer_which_gets_no_gradient(glm):
    config = peft.LoraConfig(target_modules="all-linear", r=2)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(glm), config).targeted_module_names
    ours = {name.rpartition(".")[0] for name in load_model(glm, lora=LoraSettings.parse(ALL)).trainable}
    routed = {name for name in ours if ".experts." in name}
    assert len(routed) == 6
    assert ours - routed == {name for name in theirs if ".indexer." not in name}


def test_an_adapter_of_all_linear_starts_another_run_with_that_setting(glm, tmp_path):
    (file := tmp_path / "data.jsonl").write_text('{"prompt": "a?", "completion": "yes no"}\n')
    first = api.sft(glm, file, tmp_path / "first", steps=1, lora=ALL)
    api.sft(glm, file, tmp_path / "second", adapter=first, steps=1, lora=ALL)
    targets = json.loads((tmp_path / "second/run.json").read_text())["settings"]["lora"]["targets"]
    assert {"o_proj", "kv_b_proj", "up_proj"} < set(targets)
    assert set(targets) < set(server_flags(glm, LoraSettings.parse(ALL), SglangSettings()))
