import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from made_up_models import CONFIGS
from typer.testing import CliRunner

from nibble.bench.jobs import choose, host, keep_tokenizer, measure
from nibble.bench.jobs.catalog import Case
from nibble.bench.jobs.made_up import making_up
from nibble.cli import app
from nibble.data.vocabulary import Vocabulary
from nibble.experiment.base.tokenizer import write_tokenizer
from nibble.model.load import load_model
from nibble.model.settings import ModelSettings


@pytest.mark.slow
def test_jobs_run_through_the_command_line_and_are_added_to_the_record(nibble, glm, tmp_path):
    common = ("bench", "jobs", f"--shape={glm}", "--shrink=64", f"--out={tmp_path}/jobs.json")
    nibble(*common, "--job=sft-defaults", "--cold")
    assert "rl-agent" in nibble(*common, "--job=rl-agent")
    sft, agent = json.loads((tmp_path / "jobs.json").read_text())["jobs"]
    assert sft["command"] == "nibble sft --data=chats.jsonl --steps=8 --model=model --out=out"
    assert (sft["status"], sft["sampling_seconds"], len(sft["each_step"]["seconds"])) == (0, None, 8)
    assert sft["start_seconds"] == pytest.approx(sft["seconds_to_first_step"] - sft["step_seconds"], abs=0.06)
    assert sft["kernel_cache"] == "empty" and sft["second_start_seconds"] > 0
    assert (agent["kernel_cache"], agent["second_start_seconds"]) == ("as found", None)
    assert agent["status"] == 0 < agent["sampling_seconds"] < agent["step_seconds"] < agent["seconds"]


@pytest.mark.slow
def test_a_job_beyond_the_gpu_offloads_made_up_weights_and_says_that_layers_share(glm, monkeypatch):
    monkeypatch.setattr(host, "host_bytes", lambda: 0)
    *_, record = measure([Case(job, str(glm)) for job in ("sft-glm52", "rl-12gb")], layers=3, shrink=64)
    row, rl = record["jobs"]
    assert rl["status"] == 0 <= rl["fetched_gb"] and len(rl["each_step"]["seconds"]) == 3
    assert (row["status"], row["layers_share_host_memory"], row["folder_gb"]) == (0, True, None)
    assert row["each_step"]["tokens"] == [32 * (3 + 11 + 3)] * 2 and row["step_seconds"]


def test_a_job_that_is_refused_is_recorded_and_fails_the_command(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_moe"] | {"max_position_embeddings": 64}))
    options = [f"--shape={tmp_path}", "--job=sft-262k", "--shrink=1024", f"--out={tmp_path}/jobs.json"]
    assert CliRunner().invoke(app, ["bench", "jobs", *options]).exit_code == 1
    assert [row["status"] for row in json.loads((tmp_path / "jobs.json").read_text())["jobs"]] == [2]


def test_layers_that_share_host_memory_give_the_same_model(tmp_path):
    config = CONFIGS["qwen3_moe"] | {"num_hidden_layers": 3, "mlp_only_layers": []}
    (tmp_path / "config.json").write_text(json.dumps(config))
    hosts = []
    for shares in (False, True):
        with making_up(shares):
            hosts.append(load_model(tmp_path, settings=ModelSettings(offloaded_layers=3)).offload.host)
    places = [len({x.data_ptr() for layer in each.values() for x in layer.values()}) for each in hosts]
    assert places == [3 * 6, 6]
    assert all(x.equal(hosts[1][layer][key]) for layer in range(3) for key, x in hosts[0][layer].items())


def test_the_longest_chat_runs_at_the_shape_that_has_the_positions_for_it():
    assert choose(["sft-32k", "sft-262k"], [], []) == [
        Case("sft-32k", "qwen3-30b"),
        Case("sft-262k", "qwen3.5-35b"),
    ]
    assert "sft-262k" not in [case.job for case in choose([], ["qwen3-30b"], [])]


def test_a_word_is_one_token_in_a_family_that_transformers_has_a_tokenizer_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe_text"}))
    write_tokenizer(tmp_path, [" 123 456"])
    keep_tokenizer(tmp_path)
    assert len(Vocabulary(tmp_path).tokenizer.encode(" 456 123 456")) == 3


@pytest.mark.slow
def test_a_benchmark_that_is_told_to_end_leaves_no_job_and_no_model(glm, tmp_path):
    command = [sys.executable, "-m", "nibble", "bench", "jobs", f"--shape={glm}", "--job=sft-1k"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as bench:
        while not list(tmp_path.glob("nibble-bench-*/out")) and bench.poll() is None:
            time.sleep(0.1)
        jobs = psutil.Process(bench.pid).children()
        bench.terminate()
    assert jobs and not any(job.is_running() for job in jobs)
    assert not list(tmp_path.glob("nibble-bench-*"))
