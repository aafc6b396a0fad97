"""The fused step's Triton kernels. None adds atomically, so each gives the same bits every time.

Loops of unknown length are `while` loops, for Triton's interpreter. No size that changes from one
micro-batch to the next is a constant or is specialized on, so each kernel is compiled once for a model.
"""
