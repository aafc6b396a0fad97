"""A record of steps, as the command prints it."""

from typing import Any


def table(record: dict[str, Any]) -> str:
    found = [f"{record['card'] or 'The CPU'}, copying at {record['copy_gb_per_second']:,} GB/s"]
    rows = (row for part in ("sampling", "training", "prefill", "rl") for row in record[part])
    found += dict.fromkeys(f"{row['shape']} has {_lora(row['lora'])}" for row in rows)
    for row in record["sampling"]:
        beside = "".join(
            f"; {name} {'does not fit' if ms is None else f'{ms} ms'}" for name, ms in row["peers"].items()
        )
        found.append(
            f"{row['shape']}, sampling {row['rows']} rows: {row['ms']:.2f} ms a token, "
            f"{row['ms'] / row['floor_ms']:.2f} times "
            f"the floor of {row['floor_ms']:.2f}; {row['experts_touched']:.0%} of experts read{beside}"
        )
        found += _failures(row)
    found += [
        f"{row['shape']}, prefill of {row['tokens']:,} tokens: {row['seconds']:.2f} s, "
        f"{row['seconds'] / row['forward_seconds']:.2f} times the trainer's forward pass"
        + ("; episodes' {tokens:,} in {seconds:.2f} s".format(**row["episodes"]) if row["episodes"] else "")
        for row in record["prefill"]
    ]
    for row in record["uneven"]:
        equal, spread = row["tokens_per_second"].values()
        found.append(
            f"{row['shape']}, uneven lengths: {spread:,} tokens a second, {spread / equal:.0%} of {equal:,}"
        )
    found += [
        f"{row['shape']}, log-probabilities of adapter {row['version']}: "
        f"{row['sampler']:.4f} from the trainer's, which moves {row['other_micro_batches']:.4f} "
        f"with its micro-batches and {row['next_adapter']:.4f} with the next adapter; "
        f"{row['sampler_without_replay']:.4f} if the trainer chooses its own experts"
        for row in record["agreement"]
    ]
    for row in record["training"]:
        beside = "".join(
            f"; {name} {_speed(peer)}" + (f", with {_lora(peer['lora'])}" if peer else "")
            for name, peer in row["peers"].items()
        )
        found.append(f"{row['shape']}, SFT of {row['sequences']} x {row['length']:,}: {_speed(row)}{beside}")
        found += _details(row) + _failures(row)
    for row in record["variants"]:
        found.append(f"{row['shape']}, with {row['variant']}: {_speed(row)}")
        found += _details(row)
    found += [
        f"{row['shape']}, RL step {step['step']}: sampling {step['sampling_seconds']:.1f} s, reward "
        f"{step['reward_seconds']:.1f} s, update {step['update_seconds']:.1f} s"
        + (f"; peak {step['peak_gb']} GB, planned {row['planned_peak_gb']}" if "peak_gb" in step else "")
        for row in record["rl"]
        for step in row["steps"]
    ]
    found += [
        f"{row['shape']}, TRL's GRPO, a step of {row['samples']} x {row['max_tokens']} tokens: "
        + (
            f"{row['seconds']} s, sampling {row['sampling_seconds']} s"
            if "seconds" in row
            else "does not fit"
        )
        for row in record["trl"]
    ]
    return "\n".join(found)


def _lora(lora: dict[str, Any]) -> str:
    return f"a LoRA of rank {lora['rank']} (experts: {lora['experts']})"


def _failures(row: dict[str, Any]) -> list[str]:
    return [f"  {name} failed: {reason}" for name, reason in row.get("failed_peers", {}).items()]


def _details(row: dict[str, Any]) -> list[str]:
    found = [f"  planned {row['planned_peak_gb']} GB, with {row['recomputed_layers']} layers recomputed"]
    found[0] += f" in micro-batches of {row['micro_batch_tokens']:,}"
    if "first_loss" in row:
        found[0] += (
            f"; the first step took {row['first_step_seconds']} s, with a loss of {row['first_loss']:.5f} "
            f"and a gradient of {row['first_grad_norm']:.5g}"
        )
    if profile := row.get("profile"):
        found.append(f"  {profile['launches']:,} launches kept the GPU busy for {profile['busy_seconds']} s")
        found += [
            f"  {side} {line['ms']:7.1f} ms {line['calls']:6} x {line['name']}"
            for side in ("card", "host")
            for line in profile[side]
        ]
    return found


def _speed(row: dict[str, Any] | None) -> str:
    if row is None or "tokens_per_second" not in row:
        return "does not fit"
    return f"{row['tokens_per_second']:,} tokens a second" + (
        f" in {row['peak_gb']} GB" if row["peak_gb"] else ""
    )
