"""A Mario who sees: each turn the model reads what lies ahead, and answers with one move."""

from nibble.tasks.mario.sighted.environment import SightedMario

__all__ = ["SightedMario"]
