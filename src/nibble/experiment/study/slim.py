"""Cuts a study's logs down to the fields that its figures, tables and verdicts read."""

import json
from pathlib import Path

from nibble.experiment.study.figures.collapse import ARMS as COLLAPSE_ARMS
from nibble.experiment.study.rules import LIMITS_ARMS

EVERY_ARM = (
    *("step", "held_out_loss_before", "held_out_loss"),
    *("reward_mean", "clear_rate", "state", "distinct_samples", "policy_grad_norm", "step_scale"),
)
ANATOMY = ("rollouts", "entropy", "distinct_plans", "distinct_rewards", "entropy_grad_norm", "kl_grad_norm")
BY_PROMPT = ("reward_by_prompt", "rollouts_by_prompt")


def slim_log(log: Path, arm: str) -> bytes:
    kept = {*EVERY_ARM, *ANATOMY * (arm in COLLAPSE_ARMS), *BY_PROMPT * (arm in LIMITS_ARMS)}
    *lines, last = log.read_bytes().splitlines()
    slimmed = [_slim(line, kept) for line in lines]
    slimmed.append(_slim(last, {*kept, "rollouts_by_prompt"}))  # It says which levels were played.
    return b"".join(line + b"\n" for line in slimmed)


def _slim(line: bytes, kept: set[str]) -> bytes:
    try:
        fields = {key: value for key, value in json.loads(line).items() if key in kept}
    except (ValueError, AttributeError):
        return line  # The report has to see that it is torn.
    return json.dumps(fields, separators=(",", ":")).encode()
