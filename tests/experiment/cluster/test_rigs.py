import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nibble.errors import Refusal
from nibble.experiment.cluster.needs import describe_needs
from nibble.experiment.runs import Runs
from nibble.settings import merge, read_yaml
from nibble.tasks.mario.language import MOST_MOVES, MOVES, parse, spell
from nibble.train.rl.command_settings import RlCommandSettings
from nibble.train.settings import SftSettings

RIGS = Path(__file__).parents[3] / "workflow/rigs"
NVIDIA = "nvidia/GLM-5.2-NVFP4"
GLM_RIGS = ("glm52", "glm52-5layer", "glm52-one-node", "glm52-one-gpu")


def rig(name, **config):
    return Runs(RIGS, {"rig": name, **config})


def commands(printed):
    """The arguments of each `nibble` command in a dry run, by command."""
    found = {}
    for line in re.findall(r"-m nibble (.*?) 2>&1", printed):
        name, *arguments = shlex.split(line)
        found.setdefault(name, []).append(arguments)
    return found


def overrides(arguments):
    return [argument.removeprefix("--set=") for argument in arguments if argument.startswith("--set=")]


@pytest.mark.parametrize("name", sorted(path.stem for path in RIGS.glob("*.yaml")))
def test_every_run_of_a_shipped_rig_reaches_its_commands_unchanged(name):
    runs = rig(name)
    for run in (runs.main, *runs.variants.values()):
        for stage, kind in (("sft", SftSettings), ("rl", RlCommandSettings)):
            expected = getattr(run.rig, stage).model_copy(update={"seed": run.seed})
            assert kind.load(None, overrides(run.arguments(stage))) == expected


def test_the_profile_alone_plans_the_whole_model_on_two_nodes(dry_run):
    printed = dry_run()
    found = commands(printed)
    assert found["fetch"] == [["zai-org/GLM-5.2", "results/runs/glm52/base", "--unpacked"]]
    assert found["quantize"][0][-3:] == ["--pack", "experts", "--rounding=nearest"]
    assert "base" not in found and "rl" not in found and len(found["sft"]) == 1
    grpo, dapo = sorted(
        (RlCommandSettings.load(None, overrides(arguments)) for arguments in found["slurm-rl"]),
        key=lambda settings: settings.dynamic_sampling,
    )
    assert (grpo.dynamic_sampling, grpo.entropy_bonus) == (False, 0.1)
    assert (dapo.dynamic_sampling, dapo.entropy_bonus) == (True, 0)
    assert dict(dapo.model.parallel) == {"tp": 4, "ep": 4, "etp": 2, "pp": 1} and dapo.model.backend == "te"
    assert f"--prompt={dapo.mario.prompt}" in found["demos"][0]
    assert len(re.findall(r"resources:.*nodes=2.*--gpus-per-node=8", printed)) == 2
    assert "about 2,875 GB" in printed and "Nodes: 2, with 8 GPUs each" in printed


def test_a_users_own_profile_gives_its_account_and_partition_and_no_more(dry_run, tmp_path):
    (theirs := tmp_path / "config/snakemake/slurm").mkdir(parents=True)
    (theirs / "profile.v9+.yaml").write_text(
        "executor: slurm\nslurm-qos: long\nconfig: {rig: gpu}\n"
        "default-resources: {slurm_account: '007', slurm_partition: cards, gres: 'gpu:1'}"
    )
    printed = dry_run("doctor", "rl")
    assert "Rig: glm52\n" in printed and "slurm-qos=long" in printed and "gres=" not in printed
    assert re.search("resources:.*slurm_account=007, slurm_partition=cards.*nodes=2", printed)
    [doctor] = commands(printed)["doctor"]
    assert {"--login-node", "--sampler=sglang", "--save-minutes=20", '--set=model.backend="te"'} < set(doctor)


def test_the_five_layer_rig_also_trains_on_bf16(dry_run):
    found = commands(dry_run("--config", "rig=glm52-5layer", "training={model: {backend: triton}}"))
    for name, counts in (("sft", [1, 1]), ("slurm-rl", [1, 2])):
        models = [arguments[arguments.index("--model") + 1] for arguments in found[name]]
        assert [models.count(f"results/runs/glm52-5layer/{form}") for form in ("base", "nvfp4")] == counts
        assert all('--set=model.backend="triton"' in arguments for arguments in found[name])


def test_one_key_takes_nvidias_model_and_leaves_the_profiles_rig_in_place(dry_run):
    printed = dry_run("--config", f"model={NVIDIA}")
    assert commands(printed)["fetch"] == [[NVIDIA, "results/runs/glm52/nvfp4", "--packed"]]
    assert "quantize" not in commands(printed) and "about 1,365 GB" in printed


def test_a_packed_model_has_no_bf16_arm_and_the_rig_says_so():
    runs = rig("glm52-5layer", model=NVIDIA)
    assert list(json.loads(runs.study_plan)["arms"]) == ["nvfp4", "dapo", "grpo-entropy"]
    assert runs.fetch_arguments == ["--packed", "--layers=5"]
    assert describe_needs(runs)[-1].endswith("has no bf16 weights: bf16")


def test_a_folder_is_judged_by_its_config_and_needs_no_download(glm, packed_glm, tmp_path):
    misnamed = tmp_path / "nvfp4"
    misnamed.symlink_to(glm)
    assert rig("glm52", model=str(packed_glm)).comes_packed
    assert not rig("glm52", model=str(misnamed)).comes_packed
    assert "about 900 GB" in describe_needs(rig("glm52", model=str(packed_glm)))[0]


def test_arms_follow_the_seed_and_repeat_nothing():
    runs = rig("glm52-5layer", seed=7)
    study = f"{runs.root}/study"
    assert runs.twins == [f"{study}/nvfp4/seed7", f"{study}/dapo/seed7"]
    assert {folder: runs.warm_start(run) for folder, run in runs.variants.items()} == {
        f"{study}/bf16/seed7": f"{study}/bf16/seed7/sft/adapter",
        f"{study}/grpo-entropy/seed7": f"{runs.root}/sft/adapter",
    }


@pytest.mark.parametrize(
    "sampler, flags",
    [("embedded", []), ("sglang", ["--sampler=sglang"]), ("http://a:1", ["--sampler=http://a:1"])],
)
def test_on_one_node_the_sampler_goes_to_nibble_rl(sampler, flags):
    arguments = rig("glm52", sampler=sampler, jobs={"rl": {"nodes": 1}}).main.arguments("rl")
    assert [argument for argument in arguments if "sampler" in argument] == flags


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"ranks": 4}, "multiple of 8 ranks"),
        ({"jobs": {"rl": {"gpus": 4}}}, "4 GPUs for 8 ranks"),
        ({"jobs": {"sft": {"nodes": 2}}}, "only rl"),
        ({"jobs": {"rl": {"minutes": 20}}}, "must exceed save_minutes"),
        ({"jobs": {"report": {"minutes": 1}}}, "jobs.report"),
        ({"sampler": "embedded"}, "only rl with the sampler sglang"),
        ({"sampler": "vllm"}, "sampler"),
        ({"sft": {"lora": {"rank": 8}}}, "training.lora"),
        ({"default_arms": ["wide"]}, "no arm 'wide'"),
        ({"base": {"steps": 1}}, "not both"),
        ({"study": {"wide": {"base": {"steps": 1}}}}, "study/wide: .*not both"),
        ({"model": "/shared/nope"}, "no folder /shared/nope"),
        ({"model": None, "layers": 2}, "names none"),
        ({"gpu_type": "b200 --exclusive"}, "gpu_type"),
        ({"jobs": {"quantize": {"gpu_type": "b200"}}}, "gpus is 0"),
    ],
)
def test_a_rig_that_could_not_run_is_refused_before_any_job(config, cause):
    with pytest.raises(Refusal, match=cause):
        rig("glm52", **config)


@pytest.mark.parametrize("name", GLM_RIGS)
def test_the_prompt_tells_the_truth_and_the_longest_plan_fits(name):
    rl = rig(name).rig.rl
    assert parse(rl.mario.prompt.partition("like this:")[2])[0] == tuple(MOVES)
    for move, inputs in MOVES.items():
        assert re.search(rf"{move} \([^)]*\b{sum(frames for _, frames in inputs)} frames", rl.mario.prompt)
    assert f"after {MOST_MOVES} moves" in rl.mario.prompt
    assert rl.max_tokens > len(spell([max(MOVES, key=len)] * MOST_MOVES).encode())


def test_demonstrations_carry_the_prompt_of_rl(nibble, tmp_path):
    run = rig("glm52").main
    nibble("demos", "--out", tmp_path / "demos.jsonl", "--count", 1, *run.demo_arguments)
    asked = json.loads((tmp_path / "demos.jsonl").read_text())["messages"][0]["content"]
    assert asked == run.rig.rl.mario.prompt.replace("{level}", "1-1")


@pytest.mark.parametrize("name, layers", [("glm52", 78 + 1), ("glm52-one-node", 78 + 1), ("glm52-5layer", 5)])
def test_the_stated_disk_is_that_of_the_architecture(name, layers):
    """The release's multi-token-prediction layer counts as one more, which is never packed."""
    from nibble.memory.setup import SHAPES
    from nibble.model.families import read_architecture

    config = json.loads((SHAPES / "glm52/config.json").read_text()) | {"num_hidden_layers": layers}
    weights = read_architecture(config).weights
    counts = {key: math.prod(weight.shape) * max(weight.experts, 1) for key, weight in weights.items()}
    routed = sum(n for key, n in counts.items() if weights[key].experts > 1 and ".78." not in key)
    disk = rig(name).rig.disk_gb
    assert disk.bf16 == pytest.approx(2 * sum(counts.values()) / 1e9, rel=0.01)
    assert disk.nvfp4 == pytest.approx((2 * sum(counts.values()) - routed * (2 - 4.5 / 8)) / 1e9, rel=0.01)


def test_by_the_planner_the_whole_model_fits_a_b200(nibble):
    arguments = rig("glm52").main.memory_arguments
    plan = json.loads(nibble("memory", "glm52", "--pack", "experts", "--json", *arguments))
    assert 60 < plan["weights_gb"] < plan["peak_gb"] < 180


def test_by_the_planner_one_node_of_any_of_three_gpus_holds_the_sampler_too(nibble):
    runs = rig("glm52-one-node")
    settings = [f"--set={setting}" for setting in overrides(runs.main.arguments("rl"))]
    plan = json.loads(nibble("memory", "glm52", "--rl", "--pack", runs.rig.pack, "--json", *settings))
    assert plan["cards"] == ["H100", "H200", "B200"] and plan["parts_gb"]["sampler"] > 0
    assert any(line.startswith("Nodes: 1, with 8 GPUs each") for line in describe_needs(runs))


def test_the_one_gpu_rig_starts_no_ranks_and_measures_what_fits(dry_run):
    printed = dry_run("--config", "rig=glm52-one-gpu", f"model={NVIDIA}")
    found = commands(printed)
    assert "Nodes: 1, with 1 GPUs each" in printed and (len(found["sft"]), len(found["rl"])) == (1, 2)
    assert not re.search(r"--gpus[= ]\d|model\.offload", printed)
    assert {each[0]: "--layers=5" in each for each in found["memory"]} == {
        "results/runs/glm52-one-gpu/nvfp4": True,
        "glm52": False,
    }


def test_by_the_planner_an_h100_and_the_jobs_host_hold_every_run_of_the_one_gpu_rig():
    from nibble.memory import fit, planner
    from nibble.memory.setup import read_setup

    runs, room = rig("glm52-one-gpu"), fit.GPUS["H100"] - fit.GPU_RESERVE
    for stage, run in (("sft", runs.main), *(("rl", run) for run in (runs.main, *runs.variants.values()))):
        setup = fit.with_offload_chosen(read_setup("glm52", getattr(run.rig, stage), 4096), room)
        assert planner.plan(setup).peak < 0.9 * room and setup.settings.model.offload_lora
        assert sum(planner.host_plan(setup)) < 0.95 * 1e9 * runs.rig.jobs[stage].memory_gb


@pytest.mark.slow
def test_the_whole_dag_of_the_one_gpu_rig_runs_on_a_tiny_model(three_sparse_layers, tmp_path):
    """A CPU's plan never offloads, so settings say what a GPU's would choose."""
    held = {"backend": "torch", "offloaded_layers": 3, "offload_lora": True}
    short = {"model": str(three_sparse_layers), "threads": 1, "default_arms": ["dapo"]}
    short |= {"memory_tokens": 16, "memory_layers": 2, "memory_glm52": None}
    short |= {"training": {"lora": {"rank": 8}}, "sft": {"steps": 1, "batch_size": 1, "held_out": 0}}
    # Random weights write no plan, so only the bonus gives a gradient.
    short["rl"] = {"steps": 2, "group_size": 2, "max_draws": 1, "max_tokens": 4, "entropy_bonus": 0.1}
    short["rl"] |= {"evaluation_samples": 0, "mario": {"prompt": "Play {level}."}}
    values = merge(read_yaml(RIGS / "glm52-one-gpu.yaml"), merge(short, {"training": {"model": held}}))
    (tmp_path / "short.yaml").write_text(json.dumps(values))
    command = [sys.executable, "-m", "nibble", "run", "--config", "rig=short.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    folder = tmp_path / "results/runs/short"
    steps = [json.loads(line) for line in (folder / "rl/metrics.jsonl").read_text().splitlines()]
    assert [step["grad_norm"] > 0 and step["logprob_gap"] < 1e-3 for step in steps] == [True] * 2
    assert steps[0]["fetched_gb"] > steps[1]["fetched_gb"]  # By then the cache holds what was used.
    assert json.loads((folder / "memory.json").read_text())["layers"] == 2
    assert (folder / "report.html").is_file()


@pytest.mark.parametrize("smaller", ["glm52-one-node", "glm52-one-gpu"])
def test_the_smaller_rigs_run_the_same_experiment(smaller):
    one, two = (rig(name).rig.model_dump() for name in (smaller, "glm52"))
    for stage in ("sft", "rl"):
        assert one[stage] | {"model": None} == two[stage] | {"model": None}
    assert all(one[key] == two[key] for key in ("model", "pack", "study", "default_arms"))


def test_the_default_target_names_the_arms_that_it_adds():
    [line] = describe_needs(rig("laptop"))
    assert "arms to compare with: grpo-entropy, bf16." in line
    assert describe_needs(rig("laptop", default_arms=[])) == []


def test_a_job_asks_for_its_own_type_of_gpu_or_else_the_rigs():
    runs = rig("glm52", gpu_type="b200", jobs={"memory": {"gpu_type": 4090}})
    asked = {stage: runs.resources(stage).get("slurm_extra") for stage in ("quantize", "memory", "rl")}
    assert asked == {"quantize": None, "memory": "--gpus-per-node=4090:1", "rl": "--gpus-per-node=b200:8"}
