"""Sampling with the trainer's own weights, in the trainer's process."""
