"""`nibble bench steps`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from nibble.cli.bench import bench
from nibble.errors import Refusal
from nibble.system.records import holds_record, write_record

PARTS = ("sampling", "training", "rl")


@bench.command()
def steps(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="qwen3-30b, qwen3.5-35b, glm52, or a model whose config to take; may be repeated.  "
            "[default: all three]"
        ),
    ] = None,
    part: Annotated[
        list[str] | None,
        typer.Option(help="sampling, training or rl; may be repeated.  [default: the first two]"),
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(help="Samples at a time; may be repeated.  [default: 16 64 256, or 16 for glm52]"),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    peers: Annotated[bool, typer.Option(help="Time transformers too.")] = True,
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the figures to this JSON file, or add them to it."),
    ] = None,
) -> None:
    """Time whole steps with random weights, beside transformers and beside what the memory's speed allows."""
    if unknown := set(part or ()) - set(PARTS):
        raise Refusal(f"--part takes {', '.join(PARTS)}, not {min(unknown)!r}")
    from nibble.bench.steps import TABLES, added_to, measure

    earlier = json.loads(out.read_bytes()) if out and holds_record(out, TABLES) else {}
    for record in measure(
        shape or ["qwen3-30b", "qwen3.5-35b", "glm52"], part or PARTS[:2], rows or (), layers, peers
    ):
        if out:
            write_record(out, added_to(earlier, record))
    print("\n".join(lines(record)))


def lines(record: dict[str, Any]) -> list[str]:
    found = [f"{record['card'] or 'The CPU'}, copying at {record['copy_gb_per_second']:,} GB/s"]
    for row in record["sampling"]:
        beside = "".join(
            f"; {name} {'does not fit' if ms is None else f'{ms} ms'}" for name, ms in row["peers"].items()
        )
        found.append(
            f"{row['shape']}, sampling {row['rows']} rows: {row['ms']:.2f} ms a token, "
            f"{row['ms'] / row['floor_ms']:.2f} times "
            f"the floor of {row['floor_ms']:.2f}; {row['experts_touched']:.0%} of experts read{beside}"
        )
    for row in record["uneven"]:
        equal, spread = row["tokens_per_second"].values()
        found.append(
            f"{row['shape']}, uneven lengths: {spread:,} tokens a second, {spread / equal:.0%} of {equal:,}"
        )
    found += [
        f"{row['shape']}, log-probabilities of adapter {row['version']}: "
        f"{row['sampler']:.4f} from the trainer's, which moves {row['other_micro_batches']:.4f} "
        f"with its micro-batches and {row['next_adapter']:.4f} with the next adapter"
        for row in record["agreement"]
    ]
    for row in record["training"]:
        beside = "".join(f"; {name} {_speed(peer)}" for name, peer in row["peers"].items())
        found.append(f"{row['shape']}, SFT of {row['sequences']} x {row['length']:,}: {_speed(row)}{beside}")
    found += [
        f"{row['shape']}, RL step {step['step']}: sampling {step['sampling_seconds']:.1f} s, reward "
        f"{step['reward_seconds']:.1f} s, update {step['update_seconds']:.1f} s"
        + (f"; peak {step['peak_gb']} GB, planned {row['planned_peak_gb']}" if "peak_gb" in step else "")
        for row in record["rl"]
        for step in row["steps"]
    ]
    return found


def _speed(row: dict[str, Any] | None) -> str:
    if row is None:
        return "does not fit"
    return f"{row['tokens_per_second']:,} tokens a second" + (
        f" in {row['peak_gb']} GB" if row["peak_gb"] else ""
    )
