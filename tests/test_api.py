import json
import shutil

import pytest
from peft import LoraConfig

import nibble as api
from nibble.data.template import Template

QUICK = {"max_tokens": 2, "evaluation_samples": 0, "lora": {"rank": 8}}


@pytest.fixture
def data(tmp_path):
    (file := tmp_path / "data.jsonl").write_text('{"prompt": "a?", "completion": "yes no"}\n')
    return file


@pytest.mark.parametrize(
    "call, cause",
    [
        (
            lambda: api.export("base", "adapter", "out", consumer="banana"),
            "'peft', 'sglang', 'vllm', not 'banana'",
        ),
        (lambda: api.quantize("base", "out", format="awq"), "format must be one of"),
        (lambda: api.quantize("base", "out", pack="some"), "pack must be one of"),
        (lambda: api.sft("base", [{"prompt": "a"}], "out"), "data, row 1: a row needs messages"),
        (lambda: api.rl("base", len, {"prompt": "a"}, "out"), "not a dict"),
        (lambda: api.rl("base", 5, "data", "out"), "reward must be a function"),
        (lambda: api.rl("base", out="out"), "none was given"),
        (lambda: api.rl("base", "mario", "out"), "give out="),
        (lambda: api.rl("base", "mario", out="out", loss_type="grpo"), "grpo is token_level_loss=false"),
        (lambda: api.evaluate("base", "mario", samples=8), "evaluation_samples is how many"),
        (lambda: api.evaluate("base", "chats.jsonl"), "give chats or prompts as data="),
        (lambda: api.evaluate("base", [{"prompt": "a"}]), "give chats or prompts as data="),
        (lambda: api.evaluate("base", "rewards.py"), "FILE.py:NAME"),
        (lambda: api.sft("base", "data", "out", peft_config=LoraConfig()), "calls that 'lora'"),
        (lambda: api.sft("base", "data", "out", lora=LoraConfig()), "lora: takes a dict, not PEFT's"),
        (lambda: api.sft(None, "data", "out"), "base must be a path"),
        (lambda: api.quantize("base", 5), "target must be a path"),
        (lambda: api.generate("base", 5), "a list of prompts"),
        (lambda: api.generate("base", ["a", None]), "prompt 2 must be text"),
        (
            lambda: api.generate("base", [{"role": "user", "content": "a"}]),
            "prompt 1 must be text, or a list",
        ),
        (lambda: api.generate("base", [[{"role": "user"}]]), "prompt 1"),
        (lambda: api.generate("base", [[]]), "prompt 1"),
        (lambda: api.generate("base", ["a"], samples=1.5), "samples"),
        (lambda: api.generate("base", ["a"], temperature=float("nan")), "temperature"),
        (lambda: api.generate("base", ["a"], max_tokens=None), "max_tokens"),
        (lambda: api.generate("base", ["a"], max_new_tokens=5), "calls that 'max_tokens'"),
        (
            lambda: api.generate("base", ["a"], template_options={"tokenize": True}),
            "tokenize is set by nibble",
        ),
    ],
)
def test_a_wrong_argument_is_refused(call, cause):
    with pytest.raises(api.Refusal, match=cause):
        call()


def test_a_run_does_not_resume_with_another_function(glm, data, tmp_path):
    def train(sign, steps):
        api.rl(
            glm, lambda completions: [sign] * len(completions), data, tmp_path / "rl", steps=steps, **QUICK
        )

    train(1, steps=1)
    train(1, steps=2)
    with pytest.raises(api.Refusal, match="the reward's content was"):
        train(-1, steps=3)


def test_a_reward_that_judges_nothing_gets_one_warning(glm, data, tmp_path, capsys):
    api.rl(glm, lambda completions: [None] * len(completions), data, tmp_path / "rl", steps=2, **QUICK)
    assert capsys.readouterr().err.count("gave only None") == 1


def test_a_runs_folder_given_as_an_adapter_is_pointed_to_its_adapter(glm, data, tmp_path):
    adapter = api.sft(glm, data, tmp_path / "sft", steps=1)
    with pytest.raises(api.Refusal, match=f"its adapter is {adapter}"):
        api.generate(glm, ["a"], adapter=adapter.parent)
    with pytest.raises(api.Refusal, match=f"its adapter is {adapter}"):
        api.sft(glm, data, tmp_path / "more", adapter=adapter.parent)


def test_exporting_experts_for_a_base_that_sglang_cannot_adapt_warns(glm, data, tmp_path, capsys):
    base = api.quantize(glm, tmp_path / "base", format="compressed-tensors", rounding="nearest")
    api.export(base, api.sft(base, data, tmp_path / "sft", steps=1), tmp_path / "out", consumer="sglang")
    assert "--format modelopt" in capsys.readouterr().err


def test_a_missing_tokenizer_is_named(glm, tmp_path):
    shutil.copytree(glm, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(api.Refusal, match=r"tokenizer\.json is missing"):
        api.generate(tmp_path / "model", ["a"])


def test_generate_ends_at_the_models_last_position_and_takes_the_engines_settings(glm, tmp_path, capsys):
    short, prompts = shutil.copytree(glm, tmp_path / "short"), ["a", "a b c"]
    lengths = [len(Template(glm, {}).prompt([{"role": "user", "content": text}])) for text in prompts]
    config = json.loads((glm / "config.json").read_text()) | {"max_position_embeddings": lengths[1] + 2}
    (short / "config.json").write_text(json.dumps(config))
    rooms = [lengths[1] + 2 - length for length in lengths]
    expected = [
        api.generate(glm, [text], max_tokens=room)[0] for text, room in zip(prompts, rooms, strict=True)
    ]
    assert api.generate(short, prompts, max_tokens=10**6, model={"device": "cpu"}) == expected
    assert "cut off 2 of the answers" in capsys.readouterr().err
    with pytest.raises(api.Refusal, match=r"prompt 2 has \d+ tokens, and the model has"):
        api.generate(short, ["a", "a b c d e f g"])
    with pytest.raises(api.Refusal, match=r"raise engine\.cache_gb"):
        api.generate(glm, ["a"], engine={"cache_gb": 1e-6})


def test_generate_takes_any_seed_and_refuses_what_the_model_cannot_hold(glm):
    first, again, other = (
        api.generate(glm, ["a"], seed=s, temperature=1, max_tokens=6) for s in (2**70, 2**70, -1)
    )
    assert first == again != other
    with pytest.raises(api.Refusal, match="half of a character"):
        api.generate(glm, ["\ud83d"])
    with pytest.raises(api.Refusal, match="max_tokens"):
        api.generate(glm, ["a"], max_tokens=10**8)
