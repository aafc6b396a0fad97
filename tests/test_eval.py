import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from scipy import stats
from tiny_models import adapted, logits_of, random_tokens

import nibble as package
from nibble.api import adapter_slot
from nibble.api.eval_settings import EvalSettings
from nibble.api.tasks import open_task
from nibble.checkpoint.adapter import load_adapter, save_adapter
from nibble.data.template import Template
from nibble.model.load import load_model
from nibble.model.lora.adapters import extract_adapter
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.report.comparison import Outcome, Rewards, Unit, judged_alike
from nibble.report.comparison_text import describe
from nibble.tasks import Score
from nibble.tasks.environment import Ending, Feedback, Opening, Played

QUICK = {"max_tokens": 3}
REWARDS = "def length(completions, **_):\n    print('noise')\n    return [len(c) / 20 for c in completions]\n"


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def as_chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture(scope="module")
def adapters(glm, tmp_path_factory):
    """They differ in rank, scale, targets and how the experts are adapted."""
    folder = tmp_path_factory.mktemp("adapters")
    narrow = extract_adapter(adapted(glm, "none", targets=("o_proj", "up_proj")), "glm")
    factors = {module: (a[:3].clone(), b[:, :3].clone()) for module, (a, b) in narrow.factors.items()}
    save_adapter(folder / "narrow", replace(narrow, rank=3, alpha=20, factors=factors))
    for experts in ("each", "shared-outer"):
        save_adapter(folder / experts, extract_adapter(adapted(glm, experts), "glm"))
    return [folder / name for name in ("narrow", "each", "shared-outer")]


@pytest.fixture
def prompts(tmp_path):
    return write(tmp_path / "prompts.jsonl", [{"prompt": f"q{n}", "n": n} for n in range(5)])


def test_one_loaded_base_gives_each_adapter_the_logits_that_it_has_alone(packed_glm, adapters):
    slot = adapter_slot.AdapterSlot(packed_glm, adapters, ModelSettings(), LoraSettings())
    tokens = random_tokens(2, 6).tolist()
    for adapter in [*adapters, None]:
        slot.insert(adapter)
        expected = logits_of(load_model(packed_glm, adapter), tokens)
        torch.testing.assert_close(logits_of(slot.model, tokens), expected)


def test_an_adapter_that_lacks_a_layer_is_refused_by_name(glm, adapters, tmp_path):
    whole = load_adapter(adapters[1])
    factors = {module: pair for module, pair in whole.factors.items() if ".layers.2." not in module}
    save_adapter(tmp_path / "short", replace(whole, factors=factors))
    with pytest.raises(package.Refusal, match="short: the adapter was made for another base"):
        adapter_slot.AdapterSlot(glm, [adapters[0], tmp_path / "short"], ModelSettings(), LoraSettings())


def test_losses_are_those_of_transformers_and_peft_and_the_base_is_loaded_once(
    glm, adapters, nibble, tmp_path, monkeypatch
):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chats = [as_chat("yes", "no no no"), as_chat("q", "yes"), as_chat("no", "a b c d e f")]
    data = write(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    loads = []
    monkeypatch.setattr(adapter_slot, "load_model", lambda *given: loads.append(1) or load_model(*given))
    narrow, each = package.evaluate(glm, data=data, adapter=adapters[:2], lora={"dtype": "fp32"})
    assert len(loads) == 1

    tokenizer = AutoTokenizer.from_pretrained(glm)
    stop = tokenizer.eos_token_id

    def losses(model):
        for question, answer in chats:
            options = {"add_generation_prompt": True, "enable_thinking": False}
            prompt = tokenizer.apply_chat_template([question], **options)["input_ids"]
            labels = [*tokenizer.encode(answer["content"], add_special_tokens=False), stop]
            tokens, masked = torch.tensor([prompt + labels]), torch.tensor([[-100] * len(prompt) + labels])
            yield model(tokens, labels=masked).loss.item(), len(labels)

    model = AutoModelForCausalLM.from_pretrained(glm, dtype=torch.float32)
    for found, expected in (
        (narrow["base"], list(losses(model))),
        (each, list(losses(PeftModel.from_pretrained(model, adapters[1])))),
    ):
        assert found["losses"] == pytest.approx([loss for loss, _ in expected], rel=1e-5)
        assert found["tokens"] == sum(count for _, count in expected)
        assert found["loss"] == pytest.approx(sum(map(math.prod, expected)) / found["tokens"], rel=1e-5)
    assert each["difference"]["loss"] == pytest.approx(each["loss"] - each["base"]["loss"])
    assert each["difference_from_first"]["loss"] == pytest.approx(each["loss"] - narrow["loss"])
    assert f"{adapters[0]} - base" in nibble("eval", "--model", glm, "--data", data, "--adapter", adapters[0])


def test_json_has_an_object_for_each_adapter_with_intervals_over_the_prompts(glm, adapters, prompts, capfd):
    from nibble.cli import app

    (reward := prompts.with_name("reward.py")).write_text(REWARDS)
    twin = shutil.copytree(adapters[0], prompts.with_name("twin"))
    arguments = (
        f"eval --model {glm} --task {reward}:length --data {prompts} --set max_tokens=3 --json".split()
    )

    def run(*more):
        app([*arguments, *map(str, more)], standalone_mode=False)
        return json.loads(capfd.readouterr().out)

    [bare], (first, second) = run(), run("--adapter", adapters[0], "--adapter", twin)
    assert (bare["adapter"], bare["samples"], bare["units"], second["adapter"]) == (None, 65, 5, str(twin))
    assert first["base"]["rewards"] == bare["rewards"] != first["rewards"] == second["rewards"]
    means, base_means = ([sum(row) / 13 for row in result["rewards"]] for result in (first, bare))
    assert first["reward_mean"] == pytest.approx(sum(means) / 5)
    assert first["reward_interval"] == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())
    paired = stats.ttest_rel(means, base_means).confidence_interval()
    assert first["difference"]["reward_interval"] == pytest.approx(paired)
    assert second["difference_from_first"]["reward_interval"] == [0, 0]


def test_an_environment_is_played_on_64_seeds_that_every_model_shares(glm, adapters):
    seeds = []

    class Parity:
        def reset(self, *, seed, options):
            seeds.append(seed)
            self.seed, self.left = seed, 2
            return "go", {}

        def step(self, action):
            self.left -= 1
            return "on", 5.0 * (self.seed % 2), not self.left, False, {"solved": self.seed % 2 == 1}

    [result] = package.evaluate(glm, Parity, adapter=adapters[0], max_tokens=1)
    assert len(set(seeds)) == 64 and sorted(seeds[:64]) == sorted(seeds[64:])
    odd = sum(seed % 2 for seed in seeds) / 128
    assert (result["samples"], result["interval_over"], result["turns"]) == (64, "seeds", 2)
    assert (result["reward_mean"], result["solved_rate"]) == pytest.approx((10 * odd, odd))
    assert result["difference"]["reward_mean"] == 0 and result["changed"] == []


def test_pass_at_k_is_given_once_it_is_known_what_solves(glm, prompts):
    def first_of_odd_rows(completions, n, **_):
        return [3.0 * (n[0] % 2 and place == 0) for place in range(len(completions))]

    settings = QUICK | {"group_size": 4, "evaluation_samples": 1}
    [unknown] = package.evaluate(glm, first_of_odd_rows, prompts, **settings)
    [known] = package.evaluate(glm, first_of_odd_rows, prompts, solved_reward=3, **settings)
    assert (unknown["pass_at"], unknown["solved_rate"], known["samples"]) == ({}, None, 20)
    expected = {"1": 0.4 / 4, "2": 0.4 / 2, "4": 0.4}
    assert {k: value["mean"] for k, value in known["pass_at"].items()} == pytest.approx(expected)


def rewards_of(scores, cut_by=None):
    outcomes = [Outcome(score, cut_by, 1, 1, f"got {score.reward}") for score in scores]
    return Rewards([Unit(f"row {n}", "", [[one]]) for n, one in enumerate(outcomes)], "prompts")


def solved_rates(*models):
    return [model.metrics()["solved_rate"] for model in judged_alike(list(map(rewards_of, models)))]


@pytest.mark.parametrize(
    ("parts", "weights", "rate"),
    [
        ([[1, 0.5]], None, 0.5),
        ([[1, 0], [1, 1]], [1, 0.2], 0.5),
        ([[1, 1], [0, 1]], [1, -1], 0.5),
        ([[1, 0], [-0.3, 7]], [1, 0], 0.5),
        ([[1, 0], [-0.3, -0.2]], None, None),
        ([[1, 0], [None, None]], None, 0.5),
        ([[1, 0]], [-1], None),
    ],
)
def test_a_sum_of_rewards_has_pass_at_k_only_if_each_is_right_or_wrong(prompts, parts, weights, rate):
    rewards = [lambda part=part: part for part in parts]
    task = open_task(rewards, prompts, EvalSettings(), reward_weights=weights)
    assert solved_rates(task.score(task.prompts[0], ["a", "b"])) == [rate]


@pytest.mark.parametrize(
    ("base", "adapter", "settings", "rates"),
    [
        ([(0, None)], [(0, None), (1, None)], {}, [0, 1]),
        ([(0, None)], [(0.5, None)], {}, [None, None]),
        ([(0, None)], [(1, None), (0, None)], {}, [None, None]),
        ([(0, None)], [(1, None), (1, None)], {"solved_reward": 2}, [0, 1]),
        ([(1, None)], [(-0.1, None), (1, True)], {}, [0, 1]),
    ],
)
def test_an_environment_has_pass_at_k_for_every_model_or_for_none(base, adapter, settings, rates):
    def scores(turns):
        game = type("Game", (), {"reset": print, "step": print})
        task = open_task(game, None, EvalSettings(**settings))
        feedback = [Feedback(reward=reward, solved=solved) for reward, solved in turns]
        [(score, _)] = task.start_judging(
            task.prompts[0], [Played(Opening(()), (), (), feedback, Ending())]
        )()
        return [score]

    assert solved_rates(scores(base), scores(adapter)) == rates


def test_the_table_names_the_limit_that_cut_and_says_how_to_get_pass_at_k():
    text = describe([{"adapter": None, **rewards_of([Score(2, False, "")], "max_turns").metrics()}])
    assert "100% by max_turns" in text and "--set solved_reward=X" in text


def test_a_base_and_a_foreign_adapter_are_asked_as_in_training(glm, adapters, prompts, monkeypatch):
    from safetensors.torch import load_file, save_file

    foreign = shutil.copytree(adapters[0], prompts.with_name("foreign"))
    save_file(load_file(adapters[0] / "adapter_model.safetensors"), foreign / "adapter_model.safetensors")
    options, prompt = [], Template.prompt
    monkeypatch.setattr(Template, "prompt", lambda self, *a: options.append(self.options) or prompt(self, *a))
    for adapter in (None, foreign):
        package.evaluate(glm, lambda: [0], prompts, adapter=adapter, max_tokens=1, evaluation_samples=0)
    assert options and all(each == {"enable_thinking": False} for each in options)


def test_held_out_takes_the_prompts_that_training_kept_back_and_greedy_gives_its_figure(glm, prompts):
    def reward(completions, n, **_):
        return [100 * row + len(text) for row, text in zip(n, completions, strict=True)]

    out, settings = prompts.with_name("rl"), QUICK | {"held_out": 0.4}
    adapter = package.rl(glm, reward, prompts, out, steps=1, group_size=2, lora={"rank": 2}, **settings)
    [result] = package.evaluate(
        glm, reward, prompts, adapter=adapter, temperature=0, evaluation_samples=0, **settings
    )
    after = json.loads((out / "evaluation.json").read_text())["after"]
    assert (result["samples"], result["reward_mean"]) == (2, after["reward_mean"])


def test_the_largest_changes_are_listed_with_the_worst_loss_among_them():
    def rewards(values):
        return rewards_of([Score(value, False, "") for value in values])

    noisy, exact = rewards([0.1 + 0.2, 0.1 + 0.2 - 0.3, 1.00001]), rewards([0.3, 0, 1])
    assert [change["name"] for change in noisy.changed(exact)] == ["row 2"]
    assert (noisy.difference(exact)["better"], noisy.difference(exact)["worse"]) == (1, 0)
    changed = rewards([0, 2, 3, 4, 5, 6, 7, -1]).changed(rewards([0] * 8))
    assert [change["name"] for change in changed] == ["row 6", "row 5", "row 4", "row 3", "row 7"]
    assert (changed[0]["base_text"], changed[0]["text"]) == ("got 0", "got 7")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "a task to play, or chats"),
        ("--task mario --adapter absent", "no adapter folder absent"),
        ("--task mario --adapter . --adapter .", "given twice"),
        ("--data chats.csv --set held_out=0.1", "keeps back none of 1"),
        ("--data chats.csv --set max_length=3", "chats.csv.* over max_length=3"),
        ("--task mario --set group_size=0", "group_size"),
    ],
)
def test_a_wrong_request_is_refused(glm, nibble, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.csv").write_text("prompt,completion\nyes,no\n")
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(package.Refusal, match=cause):
        nibble("eval", "--model", glm, *arguments.split())
