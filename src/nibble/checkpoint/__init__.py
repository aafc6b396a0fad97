"""Hugging Face folders and PEFT adapters, in and out."""

from nibble.checkpoint.folder import locate, save_weights
from nibble.checkpoint.names import packs
from nibble.checkpoint.reader import Checkpoint

__all__ = ["Checkpoint", "locate", "packs", "save_weights"]
