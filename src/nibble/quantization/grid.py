"""What a block of NVFP4 can hold, and the search for its best scale."""

import torch
from torch import Tensor

from nibble.nvfp4 import BLOCK, Packed
from nibble.nvfp4.format import LARGEST_BLOCK_SCALE, LARGEST_CODE, SMALLEST_BLOCK_SCALE, encode

# In steps of E4M3 from amax / 6. The larger ones put a block's largest value on 4, where the grid is finer.
STEPS = range(-2, 7)
TOP_BLOCK_SCALE = 256.0  # That of the largest block before the search. It leaves room for those steps.
BLOCKS_AT_A_TIME = {"cpu": 1 << 10, "cuda": 1 << 19}

_EXPONENT_BITS = 0x7F800000
_BITS_BEYOND_E4M3 = 20  # Of an fp32 mantissa.


def tensor_scale_for(amax: Tensor) -> Tensor:
    scale = amax / (LARGEST_CODE * TOP_BLOCK_SCALE)
    return torch.where(scale.reciprocal().isinf(), 1.0, scale)  # As in `quantize`, for a matrix of zeros.


def snap(units: Tensor) -> Tensor:
    """The nearest of the codes' values, ties to even.

    They lie half a power of two apart, from 1 on. Adding a number whose last bit is worth that much rounds.
    """
    units = units.clamp(-LARGEST_CODE, LARGEST_CODE)
    power = _power_of_two(units)
    return units.add_(power, alpha=1.5 * 2**22).sub_(power, alpha=1.5 * 2**22)


def gap(units: Tensor) -> Tensor:
    """Between the two values of the grid that lie on either side."""
    return _power_of_two(units).mul_(0.5)


def candidates(amax_N: Tensor) -> Tensor:
    """The scales worth trying, [..., C, N], for blocks whose amax is in units of the tensor scale."""
    bits = (amax_N / LARGEST_CODE).clamp_(SMALLEST_BLOCK_SCALE, LARGEST_BLOCK_SCALE).view(torch.int32)
    nearest = bits.add_(1 << _BITS_BEYOND_E4M3 - 1) >> _BITS_BEYOND_E4M3
    steps = torch.arange(STEPS.start, STEPS.stop, dtype=torch.int32, device=bits.device)
    scales = ((nearest.unsqueeze(-2) + steps[:, None]) << _BITS_BEYOND_E4M3).view(torch.float32)
    return scales.clamp_(SMALLEST_BLOCK_SCALE, LARGEST_BLOCK_SCALE)


def search(weight: Tensor, amax: float) -> Packed:
    """Packs an fp32 matrix. Each block gets the scale that leaves it the least squared error."""
    tensor_scale = tensor_scale_for(weight.new_tensor(amax))
    blocks_NB = (weight / tensor_scale).view(-1, BLOCK)
    scales = []
    for chunk_NB in blocks_NB.split(BLOCKS_AT_A_TIME[weight.device.type]):
        block_BN = chunk_NB.T.contiguous()
        scales_CN = candidates(block_BN.abs().amax(0))
        units_BCN = block_BN.unsqueeze(1) / scales_CN
        errors_CN = snap(units_BCN).sub_(units_BCN).square_().sum(0).mul_(scales_CN.square())
        scales.append(scales_CN.gather(0, errors_CN.min(0, keepdim=True).indices)[0])
    scales_N = torch.cat(scales)
    units = blocks_NB.div_(scales_N[:, None]).view_as(weight)
    return encode(units, scales_N.view(len(weight), -1), tensor_scale)


def _power_of_two(units: Tensor) -> Tensor:
    return (units.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_min_(1.0)
