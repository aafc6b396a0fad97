"""Triton kernels for a decoding step. Each has an eager twin, which is the CPU's form and its oracle."""
