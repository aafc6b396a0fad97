"""A published release of each family, at its true widths and cut to its first few layers.

A file in published/ has the options of the release's config on its first line. Each other line has a storage,
a shape and a name, which transformers' own model and its map to the published names gave for that config. The
storage follows the release's declaration. `[012]` stands for those layers, `*` for each expert, and `#` for
each shard of a table. After an empty line come samples of what a listing of the real files has besides, and
nibble does not load: scales for a cache, multi-token prediction and a vision tower.

These releases also agree with a listing of their real files that a public repository holds:

- openai/gpt-oss-20b, with a copy of its index: a layer's names, and the total size to the byte.
- nvidia/Gemma-4-26B-A4B-NVFP4, with a summary of its headers: the matrices' shapes and types, the experts'
  scales, and that experts lie one by one.
- RadixArk/Qwen3.8-Flash-Next-NVFP4, with its own number of tensors and the headers of its bf16 source: the
  source's names and shapes, and its number of values.
- nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4 and unsloth/Qwen3.8-27B-NVFP4, with their headers in
  mudler/vllm.cpp: names, shapes and types in each kind of layer, and the number of tensors.
- deepseek-ai/DeepSeek-V4-Flash, with all headers of 0xSero/DeepSeek-V4-Flash-0731-REAP, a copy with fewer
  experts: nibble opens them, and finds every weight in its shape.
- nvidia/DeepSeek-V4-Flash-NVFP4, with excerpts of its headers: an expert's tensors, which stay MXFP4 in
  multi-token prediction.
- nvidia/GLM-5.3-Flash-NVFP4, with the names of LibertAIDAI's NVFP4 copy in Avarok-Cybersecurity/atlas: every
  name of the text model but the scales', and their number.

No listing was found of RedHatAI's uploads, or of Unsloth's for the newer families.
"""

import json
import math
import re
import struct
from pathlib import Path

import pytest

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.convert import choose_packed
from nibble.checkpoint.inspection import describe
from nibble.memory.setup import read_setup
from nibble.model.architecture import expert_name
from nibble.model.families import read_architecture, supported, text_model
from nibble.model.loading.source import check_weights
from nibble.train.settings import SftSettings

RELEASES = {file.stem: file for file in sorted(Path(__file__).with_name("published").glob("*.txt"))}
BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1, "I8": 1, "I64": 8, "F8_E8M0": 1}


def config_of(release):
    return json.loads(RELEASES[release].read_text().partition("\n")[0])


def weights_of(release, parts=slice(None)):
    config = text_model(config_of(release))
    experts = next(
        (config[key] for key in ("n_routed_experts", "num_local_experts", "num_experts") if key in config), 0
    )
    sections = RELEASES[release].read_text().partition("\n")[2].split("\n\n")
    for line in "\n".join(sections[parts]).splitlines():
        storage, shape, pattern = line.split()
        layers = re.search(r"\[(\d+)\]", pattern)
        for name in [pattern.replace(layers[0], n) for n in layers[1]] if layers else [pattern]:
            for number in range(
                experts if "*" in name else config["split_ngram_parts"] if "#" in name else 1
            ):
                yield re.sub("[*#]", str(number), name), storage, list(map(int, shape.split("x")))


def tensors_of(name, storage, shape):
    """As ModelOpt, compressed-tensors and OpenAI write, and DeepSeek, Qwen and MiniMax for FP8 in blocks."""
    if storage in BYTES:
        return {name: (storage, shape)}
    if storage == "MXFP4_STACK":
        blocks = [*shape[:2], shape[2] // 32]
        return {f"{name}_blocks": ("U8", [*blocks, 16]), f"{name}_scales": ("U8", blocks)}
    (rows, columns), scalar = shape, ("F32", [])
    if storage == "FP8_E8M0":
        return {
            name: ("F8_E4M3", shape),
            name.replace(".weight", ".scale"): ("F8_E8M0", [-(-size // 128) for size in shape]),
        }
    if storage == "I8_E8M0":
        return {
            name: ("I8", [rows, columns // 2]),
            name.replace(".weight", ".scale"): ("F8_E8M0", [rows, columns // 32]),
        }
    if storage == "FP8_BLOCKS":
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", [-(-size // 128) for size in shape])}
    if storage == "FP8_ROWS":
        return {name: ("F8_E4M3", shape), f"{name}_scale": ("BF16", [rows, 1])}
    module, codes = name.removesuffix(".weight"), ("U8", [rows, columns // 2])
    if storage == "FP8":
        return {name: ("F8_E4M3", shape), f"{name}_scale": scalar, f"{module}.input_scale": ("F32", [1])}
    blocks = {f"{name}_scale": ("F8_E4M3", [rows, columns // 16])}
    if storage == "NVFP4_CT":
        scales = {f"{module}.{side}_global_scale": ("F32", [1]) for side in ("weight", "input")}
        return blocks | scales | {f"{name}_packed": codes}
    inputs = {} if storage == "W4A16" else {f"{module}.input_scale": scalar}
    return blocks | inputs | {name: codes, f"{name}_scale_2": scalar}


def write_hollow(release, folder):
    """The values are a hole in the file, and take no disk."""
    header, end = {}, 0
    for weight in weights_of(release):
        for name, (dtype, shape) in tensors_of(*weight).items():
            start, end = end, end + BYTES[dtype] * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def test_every_family_has_a_release():
    configs = list(map(config_of, RELEASES))
    unreleased = {"qwen4", "qwen4_moe"}  # But under the name qwen4_exp.
    assert set(supported()) - unreleased <= {c["model_type"] for c in (*configs, *map(text_model, configs))}


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_has_exactly_the_weights_that_its_family_reads_stored_as_its_config_says(tmp_path, release):
    (tmp_path / "config.json").write_text(json.dumps(config_of(release)))
    declared = read_setup(str(tmp_path), SftSettings(), 64).packed  # As for a Hub name, with no weights.
    write_hollow(release, tmp_path)
    checkpoint, architecture = Checkpoint.open(tmp_path), read_architecture(config_of(release))

    check_weights(checkpoint, architecture)
    table = architecture.weights.items()
    read = {expert_name(name, e) for name, w in table for e in range(w.experts or 1)}
    besides = {name for name, *_ in weights_of(release, slice(1, None))}
    others = [checkpoint.weights[name] for name in checkpoint.names - read - architecture.on_host.keys()]
    assert {weight.origin.name for weight in others} == besides
    assert all(map(checkpoint.is_packed, choose_packed(checkpoint, "all") - read))
    assert describe(checkpoint, read_values=False)["problems"] == []
    assert declared == read_setup(str(tmp_path), SftSettings(), 64).packed
    packed = {name for name, storage, _ in weights_of(release) if storage.startswith(("NVFP4", "W4A16"))}
    assert {weight.name for weight in checkpoint.weights.values() if weight.tensor_scale} == packed


def test_gpt_oss_adds_up_to_the_total_size_in_its_index():
    sizes = {
        name: BYTES[dtype] * math.prod(shape)
        for weight in weights_of("openai--gpt-oss-20b")
        for name, (dtype, shape) in tensors_of(*weight).items()
    }
    assert sum(size * (12 if ".layers." in name else 1) for name, size in sizes.items()) == 13_761_264_768


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("qwen3.5-35b", "Qwen--Qwen3.5-35B-A3B"),
        ("qwen3-235b", "nvidia--Qwen3-235B-A22B-NVFP4"),
        ("gpt-oss-20b", "openai--gpt-oss-20b"),
        ("gemma4-26b", "nvidia--Gemma-4-26B-A4B-NVFP4"),
    ],
)
def test_a_shape_is_that_of_its_release(name, release):
    published = read_architecture(config_of(release))
    assert read_setup(name, SftSettings(), 64, layers=published.layers).architecture == published
