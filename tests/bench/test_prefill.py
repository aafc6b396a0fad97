"""The timing of prefill, at a tiny shape."""

import json

from tiny_families import FAMILIES, SIZES

from nibble.bench.steps import prefill, workload
from nibble.sampling.engine.runner import Runner


def test_the_tokens_that_are_reported_are_those_that_were_timed(nibble, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | FAMILIES["qwen3_moe"]))
    for name, size in {"TOKENS": 50, "GROUPS": 2, "PROMPT": 20, "TURNS": 3, "ACTION": 4, "ANSWER": 9}.items():
        monkeypatch.setattr(prefill, name, size)
    monkeypatch.setitem(workload.COPY_BYTES, "cpu", 2**16)
    rows, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, batch: rows.append(batch.rows) or run(self, batch))
    # A clock that counts rows.
    monkeypatch.setattr(prefill, "seconds", lambda work: rows.clear() or (work(), sum(rows) or 25)[1])
    printed = nibble(
        "bench", "steps", "--shape", tmp_path, "--part=prefill", "--out", tmp_path / "steps.json"
    )
    [entry] = json.loads((tmp_path / "steps.json").read_text())["prefill"]
    assert "prefill of 50 tokens: 50.00 s, 2.00 times the trainer's forward pass" in printed
    # Each of a group's samples computes the prompt's last token for itself.
    assert entry["episodes"] == {"tokens": 2 * 20 + 16 * 2 * 9, "seconds": 2 * 19 + 16 + 16 * 2 * 9}


def test_it_stays_within_the_models_positions(nibble, tmp_path, monkeypatch):
    config = SIZES | FAMILIES["qwen3_moe"] | {"max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(workload.COPY_BYTES, "cpu", 2**16)
    printed = nibble("bench", "steps", "--shape", tmp_path, "--part=prefill")
    assert "prefill of 63 tokens" in printed and "episodes" not in printed
