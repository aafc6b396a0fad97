"""The laptop rig through the real Snakemake, with few steps and a narrow model."""

import json
import re
import subprocess
import sys

import pytest
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

SHORT = (
    "base={steps: 25, examples: 96, mario: {levels: [1-1]}, shape: {hidden_size: 64, intermediate_size: 64}}",
    "sft={steps: 2}",
    "memory_tokens=64",
)


def dag(folder, *arguments, rl="steps: 3", arms=("default_arms=[]",)):
    settings = [*SHORT, *arms, f"rl={{evaluation_samples: 16, {rl}}}"]
    command = [sys.executable, "-m", "nibble", "run", *arguments, "--config", *settings]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1200, check=False)


def would_run(folder, *arguments, **options):
    result = dag(folder, *arguments, "--dry-run", **options)
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"^(?:local)?rule (\w+):", result.stdout + result.stderr, re.MULTILINE)) - {"all"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a café")
    result = dag(folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, folder / "results/runs/laptop", result.stdout


def test_the_run_ends_by_saying_where_the_curve_and_the_gif_are(finished):
    folder, _, printed = finished
    ending = "\n".join(printed.splitlines()[-4:])
    assert Image.open(folder / re.search(r"Reward curve: +(.*)", ending)[1]).format == "PNG"
    assert Image.open(folder / re.search(r"GIF: +(.*)", ending)[1]).format == "GIF"


def test_nes_py_gives_the_final_plan_the_score_that_training_saw(finished):
    _, rig, _ = finished
    verdict, evaluation = (
        json.loads((rig / name).read_text()) for name in ("referee.json", "rl/evaluation.json")
    )
    assert (verdict["engine"], verdict["x"]) == ("nes-py", evaluation["greedy"]["reward"])
    assert [json.loads(line)["step"] for line in (rig / "rl/metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
    ]


def test_one_layout_is_measured_smaller_than_two_and_two_than_bf16(finished):
    sizes = {
        v["name"]: v["weights_gb"] for v in json.loads((finished[1] / "memory.json").read_text())["variants"]
    }
    assert sizes["one-layout"] < sizes["two-layouts"] < sizes["bf16"]


def test_transformers_opens_the_base_like_any_hub_model(finished):
    base = finished[1] / "base"
    _, loading = AutoModelForCausalLM.from_pretrained(base, output_loading_info=True)
    assert not any(loading.values())
    tokenizer = AutoTokenizer.from_pretrained(base)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "é?"}], add_generation_prompt=True)
    assert tokenizer.decode(chat["input_ids"]) == "<|user|>é?<|assistant|>"
    assert len(tokenizer.encode("1:run 2:hop 48:leap")) == 3


def test_a_change_reruns_its_stage_and_what_follows_and_nothing_before(finished):
    folder = finished[0]
    assert would_run(folder) == set()
    assert would_run(folder, rl="steps: 3, lr: 0.002") == {"rl", "referee", "report"}
    assert would_run(folder, "-R", "rl") == {"rl", "referee", "report"}
    assert would_run(folder, "-R", "sft") == {"sft", "rl", "referee", "report"}


def test_the_default_target_adds_one_seed_of_two_arms_and_no_study(finished):
    printed = dag(finished[0], "--dry-run", arms=()).stdout
    assert set(re.findall(r"output: \S*/study/(\S*)/rl/metrics", printed)) == {
        "grpo-entropy/seed0",
        "bf16/seed0",
    }
    assert "plan.json" not in printed.replace("final_plan.json", "")


def test_recording_takes_the_logs_and_no_weights_and_rebuilds_the_figures(finished):
    folder = finished[0]
    for stage in ("record", "figures"):
        assert dag(folder, stage).returncode == 0
    recorded = {
        str(path.relative_to(folder / "results/reference/laptop"))
        for path in folder.glob("results/reference/laptop/**/*")
    }
    assert {
        "rl/metrics.jsonl",
        "sft/run.json",
        "claims.json",
        "figures/reward.png",
        "figures/mario.gif",
    } <= recorded
    assert not any(name.endswith(".safetensors") for name in recorded)


def test_an_unknown_setting_is_refused_before_any_work(tmp_path):
    result = dag(tmp_path, rl="stepps: 3")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "nibble: rl: unknown setting 'stepps'; did you mean 'steps'?"
    assert not (tmp_path / "results").exists()
