"""Every released name, imported from where it was released, and called as it was then."""

import json

import torch
from tiny_families import FAMILIES, SIZES

import nibble
from nibble.data import Chat, read_chats, read_prompts
from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, decoder, grouped_query_attention, require
from nibble.nvfp4 import Packed, dequantize, quantize
from nibble.nvfp4.grouped import grouped_matmul
from nibble.nvfp4.layers import packed_layer
from nibble.tasks.mario import MarioTask
from nibble.tasks.user import UserTask


def length(completions, **_):
    return [float(len(text)) for text in completions]


def test_the_five_functions_the_readers_and_a_users_task(glm, tmp_path):
    chats, prompts = tmp_path / "chats.jsonl", tmp_path / "prompts.jsonl"
    turns = [{"role": "user", "content": "yes"}, {"role": "assistant", "content": "no"}]
    chats.write_text(json.dumps({"messages": turns}) + "\n")
    prompts.write_text('{"prompt": "yes"}\n')
    assert [(type(chat), list(chat.messages)) for chat in read_chats(chats)] == [(Chat, turns)]
    task = UserTask(length, read_prompts(prompts))
    assert [score.reward for score in task.score(task.prompts[0], ["abc"])] == [3]

    base = nibble.quantize(glm, tmp_path / "nvfp4", format="modelopt", pack="all", rounding="nearest")
    warm = nibble.sft(base, chats, tmp_path / "sft", steps=1, lora={"rank": 4}, adapter=None, fresh=False)
    quick = {
        "steps": 1,
        "max_tokens": 2,
        "evaluation_samples": 0,
        "scratch_gb": 0,
        "mario": {"engine": "fast"},
    }
    adapter = nibble.rl(
        base, length, prompts, tmp_path / "rl", adapter=warm, fresh=True, sampler=None, **quick
    )
    [answers] = nibble.generate(
        base, ["yes"], adapter=adapter, samples=2, temperature=1, max_tokens=2, seed=1
    )
    assert len(answers) == 2
    assert (nibble.export(base, adapter, tmp_path / "out", consumer="peft") / "adapter_config.json").is_file()
    assert issubclass(nibble.Refusal, Exception)


def test_the_packed_layers():
    packed, x, ends = quantize(torch.randn(2, 16, 32)), torch.randn(5, 32), torch.tensor([2, 5]).int()
    assert isinstance(packed, Packed)
    expected = grouped_matmul(x, dequantize(packed, torch.float32), ends)
    torch.testing.assert_close(packed_layer(packed)(x, ends), expected)


def test_describing_a_family():
    config: Config = SIZES | FAMILIES["qwen3_moe"]
    require(config, norm_topk_prob=True)
    experts = Experts(count=8, topk=3, width=32, layers=frozenset({1}), normalized=True)
    described = decoder(config, grouped_query_attention(config, norms=True), experts)
    assert isinstance(described, Architecture)
    assert described.weights["model.layers.1.mlp.experts.up_proj.weight"].shape == (32, 64)


def test_marios_task():
    task = MarioTask(levels=["1-1"], engine="fast", prompt="Play {level}.")
    assert task.score(task.prompts[0], ["1:run 2:hop"])[0].reward > 40
    assert not task.is_over(task.prompts[0], "1:run 2:le")
    assert task.plan_file(task.prompts[0], "1:run 2:hop")["level"] == "1-1"
