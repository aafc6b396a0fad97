import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES

import nibble as api
from nibble.checkpoint import Checkpoint
from nibble.checkpoint.convert import quantize_checkpoint
from nibble.errors import Refusal
from nibble.model.families import read_architecture
from nibble.model.settings import ModelSettings
from nibble.nvfp4 import dequantize
from nibble.quantization import calibration, costs, text, writing
from nibble.quantization.layerwise import Layerwise

EXPERTS = "model.layers.1.mlp.experts"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def texts_of(file, glm, tokens=16384, write=None):
    return text.file_text(file, glm, lambda: text.open_template(glm, None), tokens, text.WINDOW, 0, write)


def changed(glm, folder, change):
    file = shutil.copytree(glm, folder) / "model.safetensors"
    change(tensors := load_file(file))
    save_file(tensors, file)
    return folder


def test_nearest_writes_the_plain_rounding(glm, nibble, tmp_path):
    nibble("quantize", glm, tmp_path / "nearest", "--rounding=nearest")
    quantize_checkpoint(glm, tmp_path / "plain")
    assert contents(tmp_path / "nearest") == contents(tmp_path / "plain")


def test_search_lowers_the_error_of_a_model_that_nibble_cannot_run(glm, report_of, tmp_path, capsys):
    config = shutil.copytree(glm, tmp_path / "odd") / "config.json"
    config.write_text(config.read_text().replace("glm_moe_dsa", "unheard_of"))
    plain, searched = (
        api.quantize(config.parent, tmp_path / way, rounding=way) for way in ("nearest", "search")
    )
    assert report_of(searched)["relative_error"] < 0.9 * report_of(plain)["relative_error"]
    assert capsys.readouterr().err.count("can quantize this model, but not train it") == 2
    with pytest.raises(Refusal, match=r"calibration runs the model.*'unheard_of' is not supported"):
        api.quantize(config.parent, tmp_path / "calibrated", rounding="calibrated")


def test_the_report_gives_what_transformers_finds_on_unseen_text(
    glm, packed_glm, calibrated, prose, report_of, in_transformers
):
    (folder, said), (seen, unseen) = calibrated, texts_of(prose, glm)
    report = report_of(folder)
    assert not any(window in seen for window in unseen)

    def predictions(folder):
        model, routes = in_transformers(folder), []
        for layer in model.model.layers[1:]:
            layer.mlp.experts.register_forward_pre_hook(lambda _, given: routes.append(given[1]))
        logits = [model(torch.tensor([window])).logits[0] for window in unseen]
        return torch.cat(logits).log_softmax(-1), torch.cat(routes)

    wanted, wanted_routes = predictions(glm)
    for metrics, model in ((report, folder), (report["nearest"], packed_glm)):
        found, routes = predictions(model)
        assert metrics["kl"] == pytest.approx(float((wanted.exp() * (wanted - found)).sum(1).mean()), rel=0.1)
        agreement = (wanted.argmax(1) == found.argmax(1)).float().mean()
        assert metrics["top_token_agreement"] == pytest.approx(float(agreement), abs=0.03)
        kept = (wanted_routes[:, :, None] == routes[:, None]).any(2).float().mean()
        assert metrics["routing_changed"] == pytest.approx(1 - float(kept), abs=0.01)
    assert report["kl"] < 0.7 * report["nearest"]["kl"]
    assert f"{report['kl']:.4f}" in said and "Of 16 experts" in said


@pytest.mark.parametrize("rounding", ["search", "calibrated"])
def test_compressed_tensors_reads_the_result(glm, prose, tmp_path, rounding):
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationConfig

    options = {"calibration": prose} if rounding == "calibrated" else {}
    folder = api.quantize(glm, tmp_path / "out", format="compressed-tensors", rounding=rounding, **options)
    ours, stored = Checkpoint.open(folder), load_file(folder / "model.safetensors")
    [scheme] = QuantizationConfig.model_validate(ours.config["quantization_config"]).config_groups.values()
    for module in (f"{EXPERTS}.3.{kind}_proj" for kind in ("gate", "up", "down")):
        parts = {name.removeprefix(f"{module}."): t for name, t in stored.items() if name.startswith(module)}
        theirs = NVFP4PackedCompressor.decompress(parts, scheme)["weight"].float()
        torch.testing.assert_close(
            theirs, dequantize(ours.read(f"{module}.weight"), torch.float32), rtol=2**-7, atol=0
        )
    assert (
        stored[f"{EXPERTS}.3.gate_proj.weight_global_scale"]
        == stored[f"{EXPERTS}.3.up_proj.weight_global_scale"]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_writes_its_own_text_and_gains(tiny, family, report_of, tmp_path):
    options = {"pack": "all", "rounding": "calibrated", "calibration_tokens": 1024}
    report = report_of(api.quantize(tiny(family), tmp_path / "out", **options))
    assert 0 < report["kl"] < 0.9 * report["nearest"]["kl"]


@pytest.mark.parametrize(
    "family", ["gemma4", "gpt_oss", "qwen4_exp", "nemotron_h", "deepseek_v4", "glm5_next"]
)
def test_search_gains_where_a_family_has_stacks_or_names_of_its_own(tiny, family, report_of, tmp_path):
    options = {"pack": "all", "rounding": "search", "format": "compressed-tensors"}
    searched = api.quantize(tiny(family), tmp_path / "out", **options)
    assert report_of(searched)["relative_error"] < 0.9 * report_of(tiny(family, True))["relative_error"]
    assert Checkpoint.open(searched).names == Checkpoint.open(tiny(family)).names


def test_a_seed_fixes_the_bytes_even_through_an_interruption(glm, monkeypatch, tmp_path, capsys):
    def run(name, seed=1):
        return contents(
            api.quantize(glm, tmp_path / name, rounding="calibrated", calibration_tokens=1024, seed=seed)
        )

    whole, take = run("whole"), calibration.Calibrator.take
    assert run("other", seed=2)["model.safetensors"] != whole["model.safetensors"]

    def stop_within_the_last_layer(self, name):
        if name.startswith("model.layers.2.mlp.experts.3."):
            raise KeyboardInterrupt
        return take(self, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibration.Calibrator, "take", stop_within_the_last_layer)
        run("resumed")
    with pytest.raises(Refusal, match=r"resumed is unfinished, in .*resumed\.partial"):
        api.generate(tmp_path / "resumed", ["hello"])
    capsys.readouterr()
    assert run("resumed") == whole
    assert "resuming" in (said := capsys.readouterr().err) and "writing text" not in said


def test_only_the_running_layer_holds_its_matrices(glm):
    source = Checkpoint.open(glm)
    run, held = Layerwise(source, read_architecture(source.config), ModelSettings(), [[5, 6, 7]]), []

    def note(*_):
        held.append({name.split(".")[2] for name, p in run.projections.items() if p.base.weight.numel()})

    for number, layer in enumerate(run.layers):
        layer.register_forward_hook(note)
        run.run(number)
    note()
    assert held == [{"0"}, {"1"}, {"2"}, set()]


def test_an_expert_that_no_token_chooses_is_counted_and_rounded_well(glm, prose, report_of, tmp_path):
    def shun(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100

    source = changed(glm, tmp_path / "source", shun)
    report = report_of(api.quantize(source, tmp_path / "out", rounding="calibrated", calibration=prose))
    assert report["experts"]["with_no_tokens"] >= 1 and report["experts"]["count"] == 16
    assert report["modules"][f"{EXPERTS}.5.down_proj"]["relative_error"] < 0.1


@pytest.mark.parametrize(
    ("layout", "name"), [("modelopt", "input_scale"), ("compressed-tensors", "input_global_scale")]
)
def test_activation_scales_follow_the_largest_input(glm, prose, in_transformers, tmp_path, layout, name):
    options = {"rounding": "calibrated", "calibration": prose, "activation_scales": True}
    folder = api.quantize(glm, tmp_path / "out", format=layout, **options)
    assert Checkpoint.open(folder).declaration.fp4_activations
    model, peaks = in_transformers(glm), {"gate_proj": [], "down_proj": []}

    def note(experts, given):
        gate, up = torch.einsum("td,tkfd->tkf", given[0], experts.gate_up_proj[given[1]]).chunk(2, -1)
        peaks["gate_proj"].append(given[0].abs().max())
        peaks["down_proj"].append((torch.nn.functional.silu(gate) * up).abs().max())

    model.get_submodule(EXPERTS).register_forward_pre_hook(note)
    for window in texts_of(prose, glm).calibration:
        model(torch.tensor([window]))
    for projection, found in peaks.items():
        stored = float(load_file(folder / "model.safetensors")[f"{EXPERTS}.2.{projection}.{name}"])
        assert (stored if layout == "modelopt" else 1 / stored) == pytest.approx(
            float(max(found)) / 2688, rel=0.1
        )


def test_a_large_model_writes_its_text_packed_and_a_larger_one_needs_a_file(
    glm, monkeypatch, tmp_path, capsys
):
    size = (glm / "model.safetensors").stat().st_size
    options = {"pack": "all", "rounding": "calibrated", "calibration_tokens": 1024}
    monkeypatch.setattr(writing, "memory_bytes", lambda: 1.2 * size)
    api.quantize(glm, tmp_path / "out", **options)
    assert "too large to sample in bf16" in capsys.readouterr().err
    monkeypatch.setattr(writing, "memory_bytes", lambda: size / 4)
    with pytest.raises(Refusal, match=r"even in NVFP4.*give --calibration"):
        api.quantize(glm, tmp_path / "other", **options)


def test_text_chats_and_prompts_are_each_read_as_what_they_are(glm, prose, tmp_path):
    words, template = prose.read_text().split(), text.open_template(glm, None)

    def decoded(name, rows, write=None):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {
            template.tokenizer.decode(s) for part in texts_of(tmp_path / name, glm, write=write) for s in part
        }

    def opened(word):
        return template.tokenizer.decode(template.prompt([{"role": "user", "content": word}]))

    assert decoded("texts.jsonl", [{"Text": word} for word in words]) == set(words)
    chats = decoded("chats.txt", [{"prompt": word, "completion": "no"} for word in words])
    assert any(chat.startswith(f"{opened(words[0])}no") for chat in chats)
    answer = template.encode("yes")
    answered = decoded(
        "prompts.jsonl", [{"prompt": w} for w in words], lambda asked, *_: [a + answer for a in asked]
    )
    assert f"{opened(words[0])}yes" in answered
    (tmp_path / "wide.md").write_text(prose.read_text(), encoding="utf-16")
    assert texts_of(tmp_path / "wide.md", glm) == texts_of(prose, glm)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "has no text, and calibration needs at least 1,024 tokens"),
        ("a.jsonl", b"", "has no text"),
        ("a.txt", b" \n\n", "has no text"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.txt", b"too short", r"only \d+ tokens.*at least 1,024"),
        ("a.jsonl", b'{"text": "again"}\n' * 2000, "repeats aside"),
        ("a.txt", b"The quick brown fox jumps.\n" * 2000, "a few words over and over"),
        ("a.jsonl", b'{"body": "words"}\n', "line 1: calibration needs chats, prompts or a column of text"),
        ("a.txt", b"caf\xe9 au lait", "not Unicode text"),
        ("a.txt", None, "there is no calibration file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_calibration_file_is_refused_and_nothing_is_left(glm, tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=cause):
        api.quantize(glm, tmp_path / "out", rounding="calibrated", calibration=tmp_path / name)
    assert not list(tmp_path.glob("out*"))


def test_statistics_that_are_not_finite_are_refused(glm, prose, tmp_path):
    def overflow(tensors):
        for projection in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{projection}_proj.weight"] *= 1e30

    source = changed(glm, tmp_path / "source", overflow)
    with pytest.raises(Refusal, match=r"inputs of model.layers.1.mlp.experts.* are not finite"):
        api.quantize(source, tmp_path / "out", rounding="calibrated", calibration=prose)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rounding": "best"}, "rounding"),
        (
            {"rounding": "nearest", "calibration": Path("text.txt")},
            "calibration needs rounding calibrated, not nearest",
        ),
        ({"rounding": "search", "activation_scales": True}, "activation_scales needs rounding calibrated"),
        ({"rounding": "calibrated", "calibration_tokens": 10}, "calibration_tokens"),
        ({"rounding": "search"}, "is in four bits already"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(packed_glm, tmp_path, options, cause):
    with pytest.raises(Refusal, match=cause):
        api.quantize(packed_glm, tmp_path / "out", **options)


@pytest.mark.gpu
def test_a_gpu_calibrates_as_well_as_the_cpu(glm, prose, report_of, monkeypatch, tmp_path):
    options = {"pack": "all", "rounding": "calibrated", "calibration": prose}
    on_gpu = report_of(api.quantize(glm, tmp_path / "card", **options))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = report_of(api.quantize(glm, tmp_path / "cpu", **options))
    assert on_gpu["relative_error"] == pytest.approx(on_cpu["relative_error"], rel=0.03)
    assert on_gpu["kl"] < on_gpu["nearest"]["kl"]


def test_a_template_that_writes_the_date_gets_a_fixed_one_and_still_opens_chats(glm, monkeypatch):
    monkeypatch.setattr(text, "SAMPLE", 32)
    dated = "{{ strftime_now('%B %d, %Y') }}: " + text.open_template(glm, None).text
    template, architecture = text.open_template(glm, dated), read_architecture(Checkpoint.open(glm).config)

    def write(prompts, *_):
        return [[*prompt, 5 + number] for number, prompt in enumerate(prompts)]

    samples = [tokens for part in text.own_text(template, architecture, 512, 0, write) for tokens in part]
    chats = [
        tokens for tokens in samples if template.tokenizer.decode(tokens).startswith("January 01, 2025: ")
    ]
    assert len(chats) == len(samples) // 2


@pytest.mark.parametrize(
    ("hidden", "count", "topk", "tokens"),
    [(64, 8, 2, 16384), (1024, 32, 8, 49152), (2048, 128, 8, 65536), (2048, 512, 8, 131072)],
)
def test_wider_and_sparser_experts_get_more_text(hidden, count, topk, tokens):
    architecture = SimpleNamespace(hidden=hidden, experts=SimpleNamespace(count=count, topk=topk))
    assert costs.default_tokens(architecture) == tokens
