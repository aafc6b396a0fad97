import json
import shutil

import pytest

from nibble.bench.rounding import measure
from nibble.errors import Refusal
from nibble.memory.setup import SHAPES
from nibble.quantization.settings import RoundingSettings

pytestmark = pytest.mark.slow


def test_modelopts_gptq_and_calibration_both_beat_nearest(tiny, glm, nibble, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    for file in glm.glob("tokenizer*"):
        shutil.copy(file, model)
    options = (
        "--method=nearest",
        "--method=calibrated",
        "--peer",
        "--tokens=1024",
        "--seed=3",
        f"--calibration={json.__file__}",
    )
    nibble("bench", "rounding", "--model", model, *options, "--out", tmp_path / "record.json")
    record = json.loads((tmp_path / "record.json").read_text())
    kl = {name: row["code"]["kl"] for name, row in record["methods"].items()}
    assert record["source"]["code"]["kl"] == 0
    assert 0 < kl["calibrated"] < kl["nearest"] and 0 < kl["modelopt"] < kl["nearest"]
    calibrated = record["methods"]["calibrated"]
    assert calibrated["report"]["calibration"]["seed"] == 3
    first, second = calibrated["code"]["kl_sums_by_window"]
    assert first != second and (first + second) / (2 * 511) == pytest.approx(kl["calibrated"])


def test_a_calibration_file_that_will_not_serve_is_refused_before_any_checkpoint_is_kept(glm, tmp_path):
    (file := tmp_path / "short.txt").write_text("Too short.")
    text, kept = RoundingSettings(calibration=file), tmp_path / "kept"
    with pytest.raises(Refusal, match="need --method calibrated"):
        measure(str(glm), ["nearest"], 512, kept, False, text)
    with pytest.raises(Refusal, match="status 2"):
        measure(str(glm), ["nearest", "calibrated"], 512, kept, False, text)
    assert not list(kept.glob("*"))


@pytest.mark.parametrize(
    ("name", "small"),
    [
        ("qwen3-30b", {"num_experts": 16, "head_dim": 16, "num_key_value_heads": 2}),
        (
            "glm52",
            {
                "n_routed_experts": 16,
                "q_lora_rank": 32,
                "kv_lora_rank": 32,
                "index_n_heads": 2,
                "mlp_layer_types": 3 * ["dense"] + 75 * ["sparse"],  # As transformers saves it.
            },
        ),
    ],
)
def test_a_shapes_expert_layers_are_timed_and_the_total_is_called_a_projection(nibble, tmp_path, name, small):
    narrow = {"vocab_size": 256, "hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
    config = json.loads((SHAPES / name / "config.json").read_text()) | narrow | small
    (tmp_path / "config.json").write_text(json.dumps(config))
    said = nibble(
        "bench", "calibration", "--shape", tmp_path, "--tokens=1024", "--out", tmp_path / "record.json"
    )
    [shape] = json.loads((tmp_path / "record.json").read_text())["shapes"]
    assert [run["experts"] for run in shape["runs"]] == [16, 32]
    one, two = (run["seconds"] for run in shape["runs"])
    assert shape["projected_seconds"] == pytest.approx(one + (config["num_hidden_layers"] - 1) * (two - one))
    assert "Projected, not measured" in said
