"""A model learns a tool call by SFT, in its family's real template, and then makes it in an episode."""

import real_templates as real
from transformers.utils import get_json_schema

import nibble


def learns_and_plays(base, folder, steps, targets, max_tokens):
    piers = []

    def ferry(pier: str) -> str:
        """Asks.

        Args:
            pier: Which.
        """
        piers.append(pier)
        return "9"

    def every_other(completions, **_):
        return [float(number % 2) for number in range(len(completions))]

    asked = real.say("user", "Ferry?")
    called = real.say("assistant", "", tool_calls=[real.call("ferry", pier="A")])
    chat = [asked, called, real.say("tool", "9", tool_call_id="a1b2c3d4e"), real.say("assistant", "Nine.")]
    rows = [{"messages": chat, "tools": [get_json_schema(ferry)]}]
    warm = nibble.sft(base, rows, folder / "sft", steps=steps, lr=1e-2, lora={"rank": 16, "targets": targets})

    quick = {"steps": 1, "groups": 1, "group_size": 2, "max_tokens": max_tokens, "evaluation_samples": 0}
    quick |= {"adapter": warm, "tools": [ferry], "temperature": 0.2}
    nibble.rl(base, every_other, [{"prompt": [asked]}], folder / "rl", **quick)
    return piers, (folder / "rl/samples.jsonl").read_text()
