import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from nibble.bench.kernels import measure, route, table
from nibble.cli import app
from nibble.errors import Refusal


def test_skewed_routing_has_the_same_tokens_unevenly_shared():
    assert route(4, 3, "even").tolist() == [3, 6, 9, 12]
    counts = route(64, 256, "skewed").diff(prepend=torch.zeros(1))
    assert counts.sum() == 64 * 256
    assert counts.max() > 3 * 256 and counts.min() < 256 / 3


def test_bad_sizes_and_a_missing_card_are_refused(monkeypatch):
    with pytest.raises(Refusal, match="16 must divide"):
        measure([(4, 100, 256)], [1])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Refusal, match="needs a CUDA GPU"):
        measure([(4, 256, 256)], [1])


def test_the_recorded_figures_print_under_their_headings():
    record = json.loads((Path(__file__).parents[2] / "results/reference/gpu/kernels.json").read_text())
    heading, first = table(record).splitlines()[2:4]
    assert first[: heading.index("NVFP4") + 5].endswith(f" {record['products'][0]['ms']['packed']:.3f}")


@pytest.mark.gpu
def test_the_record_has_every_case_and_its_results_agree_with_bf16(tmp_path):
    sizes = ["--experts", "4", "--width", "256", "--hidden", "512", "--tokens", "4"]
    result = CliRunner().invoke(app, ["bench", "kernels", *sizes, "--out", str(tmp_path / "kernels.json")])
    assert result.exit_code == 0, result.exception
    record = json.loads((tmp_path / "kernels.json").read_text())
    assert len({(row["shape"][1], row["pass"], row["routing"]) for row in record["products"]}) == 8
    assert all(row["error"] < 0.01 for row in record["products"] + record["layers"])
    assert torch.cuda.get_device_name() in result.stdout
