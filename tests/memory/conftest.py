import json

import pytest

from nibble.memory.setup import SHAPES

# Wide enough that activations outweigh what the planner leaves out, and small enough to train in a second.
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 64,
}


@pytest.fixture(scope="session")
def glm52_with(tmp_path_factory):
    """A folder that holds GLM-5.2's config.json, with changes, and nothing else."""

    def write(**changes):
        folder = tmp_path_factory.mktemp("shape")
        config = json.loads((SHAPES / "glm52" / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return str(folder)

    return write


@pytest.fixture(scope="session")
def small(glm52_with):
    return glm52_with(**SMALL)
