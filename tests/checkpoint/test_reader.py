from pathlib import Path

import psutil
import pytest
import torch

from nibble.checkpoint import Checkpoint, bulk, reader
from nibble.errors import Refusal
from nibble.nvfp4 import dequantize

EXPERTS = "model.layers.0.mlp.experts"
FP8 = torch.float8_e4m3fn


def ones_in_nvfp4(module, *shape, separator="."):
    """Code 2 is 1.0, so every value equals the tensor scale."""
    return {
        f"{module}.weight" if separator == "." else module: torch.full((*shape, 16), 0x22, dtype=torch.uint8),
        f"{module}{separator}weight_scale": torch.ones(*shape, 2).to(FP8),
        f"{module}{separator}weight_scale_2": torch.tensor(1.0),
    }


def test_sharded_tensors_and_their_slices_are_what_safetensors_reads(glm, tensors_of):
    checkpoint, tensors = Checkpoint.open(glm), tensors_of(glm)
    assert len(list(glm.glob("*.safetensors"))) > 1
    assert set(checkpoint.names) == set(tensors)
    for name, tensor in tensors.items():
        assert checkpoint.shape(name) == tensor.shape
        assert torch.equal(checkpoint.read(name), tensor)
        assert torch.equal(checkpoint.read(name, slice(1, 2)), tensor[1:2])
        if tensor.ndim == 2:
            assert torch.equal(checkpoint.read(name, slice(1, None), slice(3, 9)), tensor[1:, 3:9])


def test_a_packed_slice_is_the_stored_bytes(packed_glm, tensors_of):
    name, tensors = "model.layers.1.mlp.experts.2.up_proj.weight", tensors_of(packed_glm)
    checkpoint = Checkpoint.open(packed_glm)
    part = checkpoint.read(name, slice(5, 29), slice(16, 48))
    assert checkpoint.shape(name) == (48, 64)
    assert torch.equal(part.codes, tensors[name][5:29, 8:24])
    assert torch.equal(part.block_scales, tensors[f"{name}_scale"].view(torch.uint8)[5:29, 1:3])
    assert torch.equal(part.tensor_scale, tensors[f"{name}_scale_2"])
    with pytest.raises(Refusal, match="inside a block"):
        checkpoint.read(name, columns=slice(8, 24))
    with pytest.raises(Refusal, match="no range 0:49"):
        checkpoint.read(name, slice(0, 49))
    with pytest.raises(Refusal, match="has no tensor other"):
        checkpoint.read("other")


@pytest.mark.parametrize("turn", [100, 4000, 2**23])
@pytest.mark.parametrize("rows", [slice(None), slice(5, 29)])
def test_a_stack_read_in_bulk_is_the_stored_bytes(glm, packed_glm, tensors_of, monkeypatch, turn, rows):
    monkeypatch.setattr(bulk, "BYTES_A_TURN", turn)
    names = [f"model.layers.1.mlp.experts.{expert}.up_proj.weight" for expert in (3, 0, 1)]
    plain, packed = (
        Checkpoint.open(x).read_onto(torch.device("cpu"), names, rows) for x in (glm, packed_glm)
    )
    assert plain.equal(torch.stack([tensors_of(glm)[name][rows] for name in names]))
    tensors = tensors_of(packed_glm)
    for expert, name in enumerate(names):
        assert packed.codes[expert].equal(tensors[name][rows])
        assert packed.block_scales[expert].equal(tensors[f"{name}_scale"].view(torch.uint8)[rows])
        assert packed.tensor_scale[expert] == tensors[f"{name}_scale_2"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("b.weight_scale", torch.nan),
        ("b.weight_scale_2", -1),
        ("b.weight_scale_2", torch.inf),
        ("c.weight", torch.nan),
    ],
)
def test_what_a_read_refuses_is_not_read_in_bulk(make_folder, name, value):
    tensors = ones_in_nvfp4("a", 4) | ones_in_nvfp4("b", 4) | {"c.weight": torch.ones(4, 4)}
    tensors[name] = torch.full(tensors[name].shape, float(value)).to(tensors[name].dtype)
    checkpoint, names = Checkpoint.open(make_folder(tensors)), ["a.weight", "b.weight"]
    found = [checkpoint.read_onto(torch.device("cpu"), each) for each in (names, ["c.weight"])]
    assert [each is None for each in found] == [name[0] == "b", name[0] == "c"]


def test_a_checkpoint_is_opened_once_until_its_files_change(glm_copy, monkeypatch):
    monkeypatch.setattr(reader, "SECONDS_TO_SETTLE", -1)
    assert Checkpoint.open(glm_copy) is Checkpoint.open(glm_copy)
    next(glm_copy.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(Refusal, match="cut off"):
        Checkpoint.open(glm_copy)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
def test_opening_and_slicing_read_little_of_a_large_file(make_folder):
    folder = make_folder({"a.weight": torch.zeros(4096, 1024)})
    Checkpoint.open(folder).read("a.weight", slice(0, 1))  # Any lazy import happens here.
    before = psutil.Process().io_counters().read_chars
    part = Checkpoint.open(folder).read("a.weight", slice(1024, 1280))
    assert part.nbytes <= psutil.Process().io_counters().read_chars - before < 1.5 * part.nbytes


@pytest.mark.parametrize("separator", [".", "_"])
@pytest.mark.parametrize(
    ("scale", "expected"),
    [(3.0, [3, 3, 3, 3]), ([3.0, 5.0], [3, 3, 5, 5]), ([[1.0, 10.0], [2.0, 20.0]], [1, 10, 2, 20])],
)
def test_a_packed_stack_gives_gate_and_up_their_scales(make_folder, separator, scale, expected):
    stack = f"{EXPERTS}.gate_up_proj"
    tensors = ones_in_nvfp4(stack, 2, 6, separator=separator)
    checkpoint = Checkpoint.open(
        make_folder(tensors | {f"{stack}{separator}weight_scale_2": torch.tensor(scale)})
    )
    names = [f"{EXPERTS}.{expert}.{half}_proj.weight" for expert in (0, 1) for half in ("gate", "up")]
    assert list(checkpoint.names) == names
    for name, value in zip(names, expected, strict=True):
        assert dequantize(checkpoint.read(name)).tolist() == [[value] * 32] * 3


def test_a_stack_as_transformers_holds_it_reads_as_transformers_saves_it(glm, make_folder, tensors_of):
    from transformers import AutoModelForCausalLM

    stacked = AutoModelForCausalLM.from_pretrained(glm).state_dict()
    assert "model.layers.1.mlp.experts.gate_up_proj" in stacked
    checkpoint = Checkpoint.open(make_folder(stacked, hidden_size=64))
    read = {name: checkpoint.read(name) for name in checkpoint.names}
    torch.testing.assert_close(read, tensors_of(glm), rtol=0, atol=0, check_dtype=False)


def test_fp8_blocks_with_ragged_edges_come_back_as_bf16(make_folder):
    torch.manual_seed(0)
    values, scales = torch.randn(300, 80).to(FP8), torch.rand(3, 2)
    declared = {"quant_method": "fp8", "weight_block_size": [128, 64]}
    folder = make_folder({"a.weight": values, "a.weight_scale_inv": scales}, quantization_config=declared)
    expected = (values.float() * torch.kron(scales, torch.ones(128, 64))[:300, :80]).bfloat16()
    assert torch.equal(Checkpoint.open(folder).read("a.weight"), expected)
    assert torch.equal(
        Checkpoint.open(folder).read("a.weight", slice(9, 290), slice(50, 70)), expected[9:290, 50:70]
    )


@pytest.mark.parametrize("scale", [torch.tensor(0.5), torch.tensor([[0.5], [2.0]])])
def test_fp8_may_have_a_scale_for_the_matrix_or_for_each_row(make_folder, scale):
    folder = make_folder({"a.weight": torch.ones(2, 16).to(FP8), "a.weight_scale": scale})
    assert torch.equal(Checkpoint.open(folder).read("a.weight").float(), scale.expand(2, 16))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"a.weight_scale": None}, r"a\.weight_scale is missing"),
        ({"a.weight_scale_2": None}, r"a\.weight_scale_2 is missing"),
        ({"a.weight": None}, r"a\.weight is missing"),
        ({"a.weight_scale": torch.ones(2, 4).to(FP8)}, r"a\.weight_scale in .* expected F8_E4M3 \[4, 2\]"),
        ({"a.weight_scale": torch.ones(4, 2)}, r"a\.weight_scale in .* is F32"),
        ({"a.weight_scale_2": torch.ones(2)}, r"a\.weight_scale_2 in .* expected one"),
        ({"a.weight": torch.ones(4, 32)}, r"a\.weight_scale.* does not go with F32"),
        ({"a.weight_scale": torch.ones(4, 1).to(FP8), "a.weight_scale_2": None}, r"scale_2 is missing"),
        ({"b.qweight": torch.ones(4, 4).int()}, r"b\.qweight in .* AWQ or GPTQ"),
        ({"a.pre_quant_scale": torch.ones(32)}, r"a\.pre_quant_scale in .* AWQ"),
        ({"b.weight": torch.ones(4, 16).to(FP8)}, r"b\.weight_scale_inv is missing"),
        ({"b.weight": torch.ones(200, 16).to(FP8), "b.weight_scale_inv": torch.ones(1, 1)}, "each .* block"),
        ({f"{EXPERTS}.gate_up_proj": torch.ones(2, 32, 48)}, r"gate_up_proj in .* \[experts, out, in\]"),
        (
            {f"{EXPERTS}.up_proj": torch.ones(1, 4, 32), f"{EXPERTS}.0.up_proj.weight": torch.ones(4, 32)},
            "twice",
        ),
    ],
)
def test_tensors_that_do_not_belong_together_are_refused_on_opening(make_folder, change, cause):
    tensors = {k: v for k, v in (ones_in_nvfp4("a", 4) | change).items() if v is not None}
    with pytest.raises(Refusal, match=cause):
        Checkpoint.open(make_folder(tensors, hidden_size=32))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a.weight_scale", torch.full((4, 2), torch.nan).to(FP8)),
        ("a.weight_scale", torch.full((4, 2), -1.0).to(FP8)),
        ("a.weight_scale_2", torch.tensor(torch.nan)),
        ("a.weight_scale_2", torch.tensor(-1.0)),
        ("b.weight", torch.tensor([[1.0] * 99 + [torch.nan]]).bfloat16()),
        ("b.weight", torch.tensor([1.0, -torch.inf])),
    ],
)
def test_values_that_are_not_numbers_are_refused_on_reading(make_folder, name, value):
    checkpoint = Checkpoint.open(make_folder(ones_in_nvfp4("a", 4) | {name: value}))
    with pytest.raises(Refusal, match=rf"{name} in .*model\.safetensors"):
        checkpoint.read(f"{name[0]}.weight")
