import re
import shutil
from unittest import mock

import pytest
import torch

import nibble as api
from nibble.checkpoint import Checkpoint
from nibble.checkpoint.adapter import Adapter, save_adapter
from nibble.errors import Refusal
from nibble.nvfp4 import Packed, dequantize, quantize
from nibble.quantization import fidelity
from nibble.quantization.feedback import Metric
from nibble.quantization.merging import Merge, round_by_chance, round_merged

MODULES = {
    "model.layers.0.mlp.gate_proj": ((4, 64), (128, 4)),
    "model.layers.0.mlp.down_proj": ((4, 128), (64, 4)),
    "model.layers.1.mlp.experts.down_proj": ((8, 4, 64), (8, 64, 4)),
}
DENSE = {
    "model.layers.0.mlp.up_proj": ((4, 64), (96, 4)),
    "model.layers.1.mlp.down_proj": ((4, 96), (64, 4)),
}


def adapter_of(size, folder, modules=MODULES):
    generator = torch.Generator().manual_seed(0)
    factors = {
        module: tuple(size * torch.randn(shape, generator=generator) for shape in shapes)
        for module, shapes in modules.items()
    }
    save_adapter(folder, Adapter(4, 4.0, "base", factors))
    return folder


@pytest.fixture
def small(tmp_path):
    """Its update is about a tenth of the gap between two codes."""
    return adapter_of(0.035, tmp_path / "adapter")


def test_a_merge_keeps_the_effect_that_nearest_loses(tiny, nibble, report_of, in_transformers, tmp_path):
    """On a dense model. In a random mixture, most of a small update's effect is to tip the routers."""
    model = tiny("llama", packed=True)
    adapter = adapter_of(0.03, tmp_path / "adapter", DENSE)
    export = ("export", "--model", model, "--adapter", adapter, "--merge=nvfp4", "--out")
    with mock.patch.object(fidelity, "compare", wraps=fidelity.compare) as compare:
        said = nibble(*export, tmp_path / "calibrated", "--calibration-tokens=2048")
    assert "rounding lost most of the update" in nibble(*export, tmp_path / "nearest", "--rounding=nearest")
    api.export(model, adapter, tmp_path / "exact", merge="bf16")
    base, exact, nearest, calibrated = map(
        in_transformers, (model, *(tmp_path / name for name in ("exact", "nearest", "calibrated")))
    )

    def kept(merged, batches):
        """The slope of the real change in the logits on the intended one."""
        before, wanted, found = (
            torch.cat([each(batch).logits.flatten(0, 1) for batch in batches])
            for each in (base, exact, merged)
        )
        p = wanted.softmax(1)
        real, intended = ((x - before) - (p * (x - before)).sum(1, keepdim=True) for x in (found, wanted))
        return float((p * real * intended).sum() / (p * intended**2).sum())

    tokens = [torch.randint(320, (128, 8), generator=torch.Generator().manual_seed(0))]
    assert kept(nearest, tokens) < 0.3 and kept(calibrated, tokens) > 0.8
    report, held_out = report_of(tmp_path / "calibrated"), compare.call_args.args[-1]
    each_alone = [torch.tensor([sequence]) for sequence in held_out]
    assert report["effect_kept"] == pytest.approx(kept(calibrated, each_alone), abs=0.05)
    assert f"{report['effect_kept']:.1%} of the adapter's effect survived" in said


def test_a_merge_moves_only_what_the_adapter_does(packed_glm, small, prose, report_of, tmp_path):
    merged = api.export(packed_glm, small, tmp_path / "out", merge="nvfp4", calibration=prose)
    before, after = Checkpoint.open(packed_glm), Checkpoint.open(merged)
    gate, up, other = (f"model.layers.0.{name}_proj.weight" for name in ("mlp.gate", "mlp.up", "self_attn.o"))
    assert after.read(gate).tensor_scale == after.read(up).tensor_scale
    assert all(torch.equal(dequantize(after.read(n)), dequantize(before.read(n))) for n in (up, other))
    experts = [
        row["update_kept"] for name, row in report_of(merged)["modules"].items() if ".experts." in name
    ]
    assert len(experts) == 8 and min(experts) > 0.6


def test_an_effect_that_rounding_drowns_gets_a_warning(packed_glm, prose, tmp_path, capsys):
    faint = adapter_of(0.005, tmp_path / "adapter")
    api.export(packed_glm, faint, tmp_path / "out", merge="nvfp4", calibration=prose)
    assert re.search(
        "warning: rounding (lost|added more noise).*serve the adapter apart", capsys.readouterr().err
    )
    api.export(packed_glm, faint, tmp_path / "own", merge="nvfp4", calibration_tokens=1024)
    assert "give --calibration the file that you trained on" in capsys.readouterr().err


def merge_of(size):
    torch.manual_seed(0)
    base, update = Packed.stack([quantize(torch.randn(512, 256))]), size * torch.randn(1, 512, 256)
    return Merge(base, dequantize(base, torch.float32) + update, update, torch.rand_like(update))


@pytest.mark.parametrize("size", [0.005, 0.05, 0.2, 5])
def test_an_update_of_any_size_is_kept_on_average(size):
    merge = merge_of(size)
    ways = [round_merged(merge, Metric.of(torch.eye(256)[None])), *[round_by_chance(merge)] * (size < 0.08)]
    for written in ways:
        error = dequantize(written, torch.float32) - merge.merged
        assert abs((error * merge.update).sum() / merge.update.square().sum()) < 0.07
        assert error.norm() / merge.merged.norm() < (0.04 if size < 0.01 else 0.12)


def test_an_unpacked_base_is_packed_with_its_update(glm, prose, report_of, tmp_path):
    large = adapter_of(0.15, tmp_path / "adapter")
    report = report_of(api.export(glm, large, tmp_path / "out", merge="nvfp4", calibration=prose))
    assert report["effect_kept"] > 0.9 and report["kl"] < 0.2 * report["base"]["kl"]


def test_a_model_that_cannot_be_run_still_merges_unless_calibration_is_asked_for(
    packed_glm, small, report_of, tmp_path, capsys
):
    config = shutil.copytree(packed_glm, tmp_path / "odd") / "config.json"
    config.write_text(config.read_text().replace("glm_moe_dsa", "unheard_of"))
    api.export(config.parent, small, tmp_path / "out", merge="nvfp4")
    assert "stochastic, and its effect is not measured, since calibration runs" in capsys.readouterr().err
    assert report_of(tmp_path / "out")["update_kept"] == pytest.approx(1, abs=0.1)
    with pytest.raises(Refusal, match="calibration runs the model"):
        api.export(config.parent, small, tmp_path / "other", merge="nvfp4", rounding="calibrated")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"merge": "fp8"}, "merge must be one of"),
        ({"merge": "bf16", "rounding": "search"}, "rounding is for a merge into nvfp4"),
        ({"merge": "bf16", "consumer": "sglang"}, "give one of them"),
        ({"merge": "nvfp4", "activation_scales": True}, "quantize the base with --activation-scales"),
        ({"merge": "nvfp4", "calibration": "."}, "that is a folder"),
        ({"calibration": "text.txt"}, "calibration is for merge='nvfp4'"),
    ],
)
def test_options_that_do_not_go_together_are_refused(packed_glm, small, tmp_path, options, cause):
    with pytest.raises(Refusal, match=cause):
        api.export(packed_glm, small, tmp_path / "out", **options)
