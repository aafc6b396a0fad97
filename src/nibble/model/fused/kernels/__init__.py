"""The fused step's Triton kernels. None adds atomically, so each gives the same bits every time.

Triton's interpreter cannot run `range` of a tensor, hence the `while` loops. No size that changes from one
micro-batch to the next is a constant or is specialized on, so each kernel is compiled once for a model.
"""
