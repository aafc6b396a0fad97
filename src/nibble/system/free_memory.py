"""How much more memory a device can give."""

import psutil
import torch


def free_bytes(device: torch.device) -> int:
    """Without what torch's allocator holds for reuse.

    An integrated GPU, such as a DGX Spark's, shares the host's memory. There CUDA counts the page cache as
    taken, though the system gives it up on demand, so reading a checkpoint would seem to fill the GPU.
    """
    if device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated:
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
