"""A mixer is the part of a layer in which tokens meet. Here each kind declares what it needs, with no torch.

The loader, the engine and the planner go by these declarations. The arithmetic is in `layers`.
"""
