import pytest

from nibble.ops.recur import fla


@pytest.mark.filterwarnings("ignore:Triton is not supported")
def test_each_of_the_librarys_kernels_tries_at_most_two_of_its_own_tilings():
    pytest.importorskip("fla")
    fla.rule()
    tuners = {tuner for tuner in fla.tuners() if not tuner.early_config_prune}
    assert {"chunk_kda_bwd_kernel_intra", "l2norm_fwd_kernel"} <= {t.base_fn.__name__ for t in tuners}
    assert sum(len(tuner.configs) for tuner in tuners) > 100
    for tuner in tuners:
        kept = tuner.prune_configs({})
        assert 1 <= len(kept) <= 2 and all(tiling in tuner.configs for tiling in kept)
