"""Triton kernels over the one stored layout. This package is imported only where Triton will run."""

from nibble.nvfp4.kernels.codec import dequantize, quantize
from nibble.nvfp4.kernels.dispatch import multiply

__all__ = ["dequantize", "multiply", "quantize"]
