import json
import shutil

import pytest

pytestmark = pytest.mark.slow


def test_modelopts_gptq_and_calibration_both_beat_nearest(tiny, glm, nibble, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    for file in glm.glob("tokenizer*"):
        shutil.copy(file, model)
    options = (
        "--method=nearest",
        "--method=calibrated",
        "--peer",
        "--tokens=512",
        f"--calibration={json.__file__}",
    )
    nibble("bench", "rounding", "--model", model, *options, "--out", tmp_path / "record.json")
    record = json.loads((tmp_path / "record.json").read_text())
    kl = {name: row["code"]["kl"] for name, row in record["methods"].items()}
    assert record["source"]["code"]["kl"] == 0
    assert 0 < kl["calibrated"] < kl["nearest"] and 0 < kl["modelopt"] < kl["nearest"]


def test_a_shapes_layers_are_timed_and_the_total_is_called_a_projection(glm, nibble, tmp_path):
    config = json.loads((glm / "config.json").read_text())
    del config["mlp_layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    said = nibble(
        "bench", "calibration", "--shape", tmp_path, "--tokens=1024", "--out", tmp_path / "record.json"
    )
    [shape] = json.loads((tmp_path / "record.json").read_text())["shapes"]
    one, two = (run["seconds"] for run in shape["runs"])
    assert shape["projected_seconds"] == pytest.approx(one + 2 * (two - one))
    assert "Projected, not measured" in said
