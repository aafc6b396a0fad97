import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_portable_kernels_pass_their_tests_in_tritons_interpreter():
    """It takes a process of its own, because Triton reads TRITON_INTERPRET when it is imported."""
    pytest.importorskip("triton")
    here = Path(__file__).parent
    files = [here / "kernels", here / "test_grouped.py", here / "test_layers.py"]
    files += [here.parent / "ops/test_kernels.py", here.parent / "ops/test_step.py"]
    files += [here.parent / "doctor/test_step.py", here.parent / "ops/test_pools.py"]
    files += [f"{here.parent}/checkpoint/test_mxfp4.py::test_the_kernels_decode_the_subnormal_scales"]
    files += [
        f"{here.parent}/ops/test_scan.py::test_the_decoding_kernel_reads_prompts_and_goes_on_from_their_states"
    ]
    files += [f"{here.parent}/model/test_hybrids.py::test_the_engines_kernels_match_the_trainer"]
    files += [
        f"{here.parent}/model/test_offload.py::test_the_kernel_copies_the_touched_experts_from_wherever_they_lie"
    ]
    recurrence = f"{here.parent}/ops/test_recurrence.py::test_the_kernels_"
    files += [f"{recurrence}give_each_sequence_its_own_results_and_gradients"]
    files += [f"{recurrence}go_on_from_a_state_and_pass_back_the_gradients_of_the_last_ones"]
    files += [here.parent / "ops/test_prefill.py", here.parent / "ops/test_tree_attention.py"]
    tiled = "test_tiled_prefill_beside_decoding_groups_gives_the_trainers_logprobs"
    heard = "test_environments_are_heard_during_a_long_prefill_and_no_turn_is_read_twice"
    files += [f"{here.parent}/sampling/engine/test_prefill.py::{name}" for name in (tiled, heard)]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", *files]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
