"""What people type after `--config`."""

from pathlib import Path

import pytest
from snakemake.cli import parse_config

from nibble.cli.workflow import nest_config
from nibble.errors import Refusal
from nibble.experiment.runs import Runs
from nibble.tasks.mario.language import MOST_MOVES, MOVES, spell
from nibble.train.rl.command_settings import RlCommandSettings

RIGS = Path(__file__).parents[2] / "workflow/rigs"


def runs_of(*config):
    return Runs(RIGS, parse_config(list(nest_config(["--config", *config]))[1:]))


def test_dotted_keys_and_an_emoji_reach_the_command():
    arguments = runs_of("rl.steps=5", "rl.mario.prompt=Go 🍄 {level}", "rl={lr: 0.5}").main.arguments("rl")
    settings = RlCommandSettings.load(None, [argument.removeprefix("--set=") for argument in arguments])
    assert (settings.steps, settings.lr, settings.mario.prompt) == (5, 0.5, "Go 🍄 {level}")


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert runs_of("folder=~/runs").root == f"{tmp_path}/runs/laptop"


@pytest.mark.parametrize("entry", ["rl", "=1", "rl..steps=1", "1=1"])
def test_what_snakemake_would_answer_with_a_traceback_is_refused(entry):
    with pytest.raises(Refusal, match="--config takes key=value"):
        runs_of(entry)


def test_a_rig_hands_its_rounding_to_quantize(tmp_path):
    (text := tmp_path / "my text.txt").touch()
    assert runs_of("pack=all").rounding_arguments == ["--rounding=nearest"]
    asked = runs_of("rounding=calibrated", f"calibration={text}")
    assert asked.rounding_arguments == ["--rounding=calibrated", f"--calibration={text}"]
    with pytest.raises(Refusal, match="calibration needs rounding calibrated"):
        runs_of(f"calibration={text}")
    with pytest.raises(Refusal, match="comes quantized"):
        runs_of("rig=glm52", "model=nvidia/GLM-5.2-NVFP4", "rounding=search")


def test_the_default_arms_run_at_their_first_seed_unless_they_share_the_rigs():
    assert [run.seed for run in runs_of("seed=7").default_runs] == [7, 7]
    assert [run.seed for run in runs_of("seed=7", "default_arms_share_seed=false").default_runs] == [500, 500]


def test_the_studys_seeds_are_none_that_chose_a_setting():
    runs = runs_of("rig=laptop")
    planned = {run.seed for arm in runs.study.values() for run in arm}
    assert len(planned) == 20
    assert planned.isdisjoint({runs.main.seed, *(run.seed for run in runs.sweep), *range(100, 300)})


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("rl.steps=3", "rl has no effect beside pretrained"),
        ("pretrained.models.granite.rl.steps=3", "orders has no reward"),
    ],
)
def test_the_pretrained_rig_refuses_what_it_would_ignore(entry, cause):
    with pytest.raises(Refusal, match=cause):
        runs_of("rig=pretrained", entry)


@pytest.mark.parametrize("rig", ["laptop", "gpu", "five-layer"])
def test_another_model_needs_no_other_setting_and_has_room_for_the_longest_plan(rig):
    runs = runs_of(f"rig={rig}", "model=some/model")
    assert runs.rig.rl.max_tokens > len(spell([max(MOVES, key=len)] * MOST_MOVES))
    assert runs.fetch_arguments == ["--unpacked", *["--layers=5"] * (rig == "five-layer")]
    assert list(runs.left_out) == ["wide"] * (rig == "laptop")


def test_a_base_that_the_user_asks_for_beside_a_model_is_still_refused():
    with pytest.raises(Refusal, match="not both"):
        runs_of("model=some/model", "base.steps=3")


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("reward.py", "prompts.jsonl", "chats.jsonl"):
        Path(name).touch()
    return "model=some/model", "task=reward.py:score", "data=prompts.jsonl"


@pytest.mark.parametrize("rig", ["laptop", "five-layer", "glm52"])
def test_another_task_takes_nothing_of_marios_and_its_files_are_inputs(own, rig):
    runs = runs_of(f"rig={rig}", *own)
    assert runs.own.rl_files == ["reward.py", "prompts.jsonl"] and not runs.sweep
    for run in (runs.main, *runs.variants.values()):
        assert "mario" not in " ".join(run.arguments("rl"))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("task=absent.py:score", "task: there is no file absent.py"),
        ("task=score", "task takes mario or sighted-mario or FILE.py:NAME"),
        ("task=mario", "Mario takes no data"),
        ("task=[mario, 'reward.py:score']", "stands alone"),
        ("data=absent.jsonl", "data: there is no file absent.jsonl"),
        ("sft_data=absent.jsonl", "sft_data: there is no file"),
        ("rl.mario.levels=[2-1]", "no effect on another task"),
        ("demos=opening", "demos has no effect"),
        ("gpu_type=b200", "none of the rig's jobs asks for a GPU"),
        ("sweep.points=[{seeds: [1], sft: {steps: 2}}]", "no sft_data"),
        ("sweep.points=[{seeds: [1], model: a/m}, {seeds: [1], model: b/m}]", "would share the folder"),
        ("intervene.dapo=[1]", "no arm 'dapo' with seed 1"),
    ],
)
def test_an_own_task_that_could_not_run_is_refused_before_any_work(own, entry, cause):
    with pytest.raises(Refusal, match=cause):
        runs_of(*own, entry)


def test_an_own_task_needs_something_to_start_from(own):
    with pytest.raises(Refusal, match="needs a model, or a file as sft_data"):
        runs_of(*own[1:])
    assert runs_of(*own[1:], "sft_data=chats.jsonl").own.sft_files == ["chats.jsonl"]


def test_five_layers_fresh_seeds_chose_nothing_and_its_arm_of_defaults_has_them():
    runs = runs_of("rig=five-layer")
    planned = {run.seed for arm in runs.study.values() for run in arm}
    assert len(planned) == 8 and planned.isdisjoint({runs.main.seed, *(run.seed for run in runs.sweep)})
    ours, defaults = runs.study["defaults"][0].rig.rl.model_dump(), RlCommandSettings().model_dump()
    differing = {name for name in ours if ours[name] != defaults[name]}
    assert differing == {"max_tokens", "evaluation_samples", "speculative"}
