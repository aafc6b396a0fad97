import shutil

import pytest

import nibble as api

QUICK = {"max_tokens": 2, "evaluation_samples": 0, "lora": {"rank": 8}}


@pytest.fixture
def data(tmp_path):
    (file := tmp_path / "data.jsonl").write_text('{"prompt": "a?", "completion": "yes no"}\n')
    return file


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: api.export("base", "adapter", "out", consumer="banana"), "'peft', 'sglang', not 'banana'"),
        (lambda: api.quantize("base", "out", format="awq"), "format must be one of"),
        (lambda: api.quantize("base", "out", pack="some"), "pack must be one of"),
        (lambda: api.sft("base", [{"prompt": "a"}], "out"), "not a list"),
        (lambda: api.rl("base", len, [{"prompt": "a"}], "out"), "not a list"),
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
    base = api.quantize(glm, tmp_path / "base", format="compressed-tensors")
    api.export(base, api.sft(base, data, tmp_path / "sft", steps=1), tmp_path / "out", consumer="sglang")
    assert "--format modelopt" in capsys.readouterr().err


def test_a_missing_tokenizer_is_named(glm, tmp_path):
    shutil.copytree(glm, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(api.Refusal, match=r"tokenizer\.json is missing"):
        api.generate(tmp_path / "model", ["a"])
