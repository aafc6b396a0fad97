import subprocess
import sys

import pytest

FREES_LARGE_BLOCKS = """
import resource, sys
from nibble.system.heap import return_large_blocks

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

b"x" * (30 << 20)  # Once a block of this size is freed, glibc takes smaller ones from its heap.
if sys.argv[1] == "True":
    return_large_blocks()
before, size = resident(), 8 << 20
blocks = [b"x" * size for _ in range(20)]
del blocks[:-1]
print((resident() - before) / size)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="glibc's heap")
@pytest.mark.parametrize(("returned", "blocks"), [(False, 20), (True, 1)])
def test_freed_blocks_leave_the_process(returned, blocks):
    kept = subprocess.check_output([sys.executable, "-c", FREES_LARGE_BLOCKS, str(returned)])
    assert float(kept) == pytest.approx(blocks, abs=1)
