from types import SimpleNamespace

import psutil
import pytest
import torch

from nibble.system.free_memory import free_bytes


@pytest.mark.parametrize(
    ("device", "is_integrated", "expected"), [("cuda", False, 40), ("cuda", True, 100), ("cpu", False, 100)]
)
def test_the_page_cache_counts_as_free_where_the_memory_is_the_hosts(
    monkeypatch, device, is_integrated, expected
):
    properties = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (40, 128))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    assert free_bytes(torch.device(device)) == expected
