"""The NVFP4 number format and its kernels. Nothing here knows of a model."""

from nibble.nvfp4.codec import dequantize, quantize
from nibble.nvfp4.format import BLOCK, Packed, dequantize_reference, quantize_reference

__all__ = ["BLOCK", "Packed", "dequantize", "dequantize_reference", "quantize", "quantize_reference"]
