"""A training folder: its state, its identity and its logs."""
