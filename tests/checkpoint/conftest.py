import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

from nibble.checkpoint.adapter import Adapter
from nibble.checkpoint.convert import quantize_checkpoint


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    """A tiny random GLM as transformers saves it: a dense layer and one with four experts, in shards."""
    config = GlmMoeDsaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        moe_intermediate_size=48,
        num_hidden_layers=2,
        first_k_dense_replace=1,
        n_routed_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=32,
        kv_lora_rank=16,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=16,
        index_n_heads=2,
        index_head_dim=32,
        index_topk=64,
        initializer_range=0.1,
    )
    folder = tmp_path_factory.mktemp("glm")
    torch.manual_seed(0)
    GlmMoeDsaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="100KB")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture(scope="session")
def packed_glm(glm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "glm"
    quantize_checkpoint(glm, folder, pack="all")
    return folder


@pytest.fixture(scope="session")
def tensors_of():
    """All that a folder stores, read by the safetensors library."""
    return lambda folder: {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.fixture
def make_folder(tmp_path):
    def make(tensors, name="made", **config):
        folder = tmp_path / name
        folder.mkdir()
        save_file({k: v.clone().contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


@pytest.fixture
def glm_copy(glm, tmp_path):
    return shutil.copytree(glm, tmp_path / "copy")


@pytest.fixture(scope="session")
def make_adapter():
    """Random factors of rank 4 for the MLPs of `glm`. `experts` is "each", "shared" or None."""

    def make(experts="each", size=0.1):
        generator = torch.Generator().manual_seed(1)
        modules = [("0.mlp", 96, ()), ("1.mlp.shared_experts", 48, ())]
        factors = {}
        for module, width, each in modules + ([("1.mlp.experts", 48, (4,))] if experts else []):
            outer = (1,) if each and experts == "shared" else each
            widen, narrow = [(*outer, 4, 64), (*each, width, 4)], [(*each, 4, width), (*outer, 64, 4)]
            for projection, shapes in (("gate", widen), ("up", widen), ("down", narrow)):
                pair = tuple(size * torch.randn(shape, generator=generator) for shape in shapes)
                factors[f"model.layers.{module}.{projection}_proj"] = pair
        return Adapter(rank=4, alpha=8.0, base="base", factors=factors)

    return make
