"""Users' data files, as chats for SFT or prompts for RL. See docs/reference/data.md."""

from nibble.data.chats import Chat, read_chats
from nibble.data.prompts import read_prompts

__all__ = ["Chat", "read_chats", "read_prompts"]
