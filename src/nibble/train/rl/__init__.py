"""Reinforcement learning. Read `loop` first, and `objective` for the loss."""
