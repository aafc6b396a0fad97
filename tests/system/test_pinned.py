import pytest
import torch

from nibble.system import pinned


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_parked_memory_is_used_again_only_once_nothing_reads_it(monkeypatch, device):
    monkeypatch.setattr(pinned, "SLAB_BYTES", 4096)
    monkeypatch.setattr(pinned, "_slabs", {})
    values = torch.randn(5, 30, 25, device=device).bfloat16()
    parked = [pinned.parked(each.T) for each in values]
    [slabs], first = pinned._slabs.values(), parked[0].data_ptr()
    assert len(slabs) == 3 and torch.stack([x.to(device) for x in parked]).equal(values.mT)
    assert device == "cpu" or parked[0].is_pinned()
    row = parked[0][3]
    del parked
    assert pinned.parked(values[4]).data_ptr() != first and row.to(device).equal(values[0, :, 3])
    del row
    assert pinned.parked(values[4]).data_ptr() == first
    assert pinned.parked(values).to(device).equal(values) and len(slabs) == 1
