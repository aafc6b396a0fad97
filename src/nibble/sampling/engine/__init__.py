"""Sampling with the trainer's own weights, in the trainer's process. Read `core` first."""
