"""Real processes over gloo. They are forked from one that has done the imports, which is most of the cost."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tiny_models import relative_error

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("parallel_worker.py")
LAYOUTS = {
    "published": "8:4,4,2:shared-outer",
    "pipeline": "8:2,2,1,2:each",
    "data-parallel": "3:1,1,1:each",
    "expert-data-parallel": "4:2,2,1:shared-outer:gate_proj,up_proj,down_proj,lm_head,embed_tokens",
    "more ranks than choices": "4:2,4,1:each",
}


def alone(job):
    return "1:1,1,1:" + job.split(":", 2)[2]


@pytest.fixture(scope="module")
def results(packed_glm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    jobs = [*sorted(set(map(alone, LAYOUTS.values()))), *LAYOUTS.values()]
    subprocess.run([sys.executable, WORKER, packed_glm, folder, *jobs], check=True, timeout=900)
    return lambda job: load_file(folder / f"{job}.safetensors")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_give_the_single_processs_loss_gradients_samples_and_update(results, layout):
    found, expected = results(LAYOUTS[layout]), results(alone(LAYOUTS[layout]))
    assert sum(".experts." in name and name.startswith("gradient") for name in expected) == 12
    assert_alike(found, expected)


def test_ranks_that_offload_their_experts_and_lora_give_the_same(three_sparse_layers, tmp_path):
    jobs = "1:1,1,1:shared-outer", "4:1,2,1:shared-outer offloaded"  # Two ranks hold each expert.
    subprocess.run([sys.executable, WORKER, three_sparse_layers, tmp_path, *jobs], check=True, timeout=900)
    expected, found = (load_file(tmp_path / f"{job}.safetensors") for job in jobs)
    assert_alike(found, expected)


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name in (
        name for name in expected if not (name.endswith("seconds") or found[name].equal(expected[name]))
    ):
        # Adam's first step is the gradient's sign, which rounding can flip where the gradient is near zero.
        assert relative_error(found[name], expected[name]) < (5e-3 if name.startswith("update") else 1e-4), (
            name
        )
