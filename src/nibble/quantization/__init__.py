"""Ways to choose NVFP4's codes and scales that cost less than rounding to nearest.

See docs/guide/quantize.md.
"""
