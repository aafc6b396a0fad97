"""A tiny random GLM-5.2 that transformers made and saved, which many tests load."""

import os
from functools import cache

import pytest
from small_llamas import small_llama  # noqa: F401

os.environ.setdefault("OMP_NUM_THREADS", "1")  # pytest runs one worker a core.

TINY_GLM = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "index_n_heads": 32,  # With few heads, many keys tie at 0, and transformers breaks ties arbitrarily.
    "index_head_dim": 16,
    "index_topk": 8,
    "indexer_types": ["full", "shared", "full"],
    "eos_token_id": 0,
}


def pytest_collection_modifyitems(items):
    if needy := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        for item in [] if torch.cuda.is_available() else needy:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    import torch
    from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

    from nibble.experiment.base.tokenizer import write_tokenizer

    torch.manual_seed(0)
    model = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**TINY_GLM))
    for name, tensor in model.state_dict().items():  # Norms and biases too, so that none can go unused.
        tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.1)
    folder = tmp_path_factory.mktemp("glm")
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, ["yes no yes", "no"])
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a family, tiny and random, as transformers saves it or as nibble packs that."""
    from in_transformers import write_tiny

    from nibble.checkpoint.convert import quantize_checkpoint

    @cache
    def made(name, packed, seed):
        folder = tmp_path_factory.mktemp("family") / "model"
        if packed:
            quantize_checkpoint(made(name, False, seed), folder, pack="all")
        else:
            write_tiny(name, folder, seed)
        return folder

    return lambda name, packed=False, seed=0: made(name, packed, seed)


@pytest.fixture(scope="session")
def nibble():
    """Runs a command in this process, and returns what it printed. A refusal is raised."""
    from typer.testing import CliRunner

    from nibble.cli import app

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def packed_glm(glm, nibble, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "glm"
    nibble("quantize", glm, folder, "--pack", "all", "--rounding=nearest")
    return folder


@pytest.fixture(scope="session")
def three_sparse_layers(tmp_path_factory):
    """Offloaded, two of them take turns in the same memory."""
    from made_up_models import CONFIGS, write_made_up

    config = {"num_hidden_layers": 3, "mlp_only_layers": [], "vocab_size": 320}
    config |= {"num_experts": 8, "num_experts_per_tok": 2}
    return write_made_up(tmp_path_factory.mktemp("sparse"), CONFIGS["qwen3_moe"] | config)


@pytest.fixture(
    params=[
        "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else pytest.param("cuda", marks=pytest.mark.gpu)
    ]
)
def triton_device(request):
    """Where Triton runs: a GPU, or the CPU in the process that test_interpreter.py starts."""
    return request.param
