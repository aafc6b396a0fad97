"""The pretrained rig through the real Snakemake, with a tiny random model in place of the Hub's."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from nibble.experiment.pretrained import exercises


def test_every_answer_is_right_and_no_question_comes_twice():
    rows = exercises.any_of_three() + exercises.largest_of_three()
    numbers = [list(map(int, re.findall(r"\d+", row["prompt"]))) for row in rows]
    assert len(set(map(frozenset, numbers))) == len(rows)
    for row, three in zip(rows, numbers, strict=True):
        assert int(row["answer"]) == max(three) if "answer" in row else int(row["completion"]) in three
    for row in exercises.orders():
        count, price = map(int, re.findall(r"\d+", row["prompt"]))
        assert row["completion"].endswith(f"total={count * price}")
    assert exercises.correct([" 71", "7", "71."], ["71"] * 3) == [1, 0, 0]


@pytest.mark.slow
def test_the_rig_judges_each_rounding_against_bf16_and_records_that(glm, tmp_path):
    subject = {
        "model": str(glm),
        "exercise": "largest",
        "sft": {"steps": 2, "held_out": 0.02},
        "rl": {"steps": 2, "group_size": 2, "max_tokens": 2, "held_out": 0.002},
    }
    rig = {"pretrained": {"roundings": ["nearest", "search"], "models": {"tiny": subject}}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(rig))
    for targets in ([], ["record"], ["figures"]):
        command = [sys.executable, "-m", "nibble", "run", *targets, "--config", "rig=own.yaml"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "warning: " not in result.stderr or not targets

    recorded = tmp_path / "results/reference/own"
    claims = {claim["id"]: claim for claim in json.loads((recorded / "claims.json").read_text())}
    for name in ("precision-sft", "precision-rl"):
        assert [case["name"] for case in claims[name]["cases"]] == ["tiny-nearest", "tiny-search"]
        assert (recorded / f"figures/{name}.png").exists()
    logs = recorded.glob("study/*/seed0/sft/metrics.jsonl")
    assert len({json.loads(log.read_text().splitlines()[0])["held_out_loss_before"] for log in logs}) == 3
    rewards = {json.loads(run.read_text())["reward"] for run in recorded.glob("study/*/seed0/rl/run.json")}
    assert rewards == {"exercises.py:correct"}
