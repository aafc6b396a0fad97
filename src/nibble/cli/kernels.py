"""`nibble bench kernels`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nibble.cli.bench import bench
from nibble.system.records import write_record


@bench.command()
def kernels(
    experts: Annotated[int, typer.Option(help="Experts on the card.")] = 64,
    width: Annotated[int, typer.Option(help="An expert's inner width.")] = 2048,
    hidden: Annotated[int, typer.Option(help="The model's width.")] = 6144,
    tokens: Annotated[
        list[int] | None,
        typer.Option(help="Tokens an expert; repeat it for several. [default: 1 4 16 64 256 1024]"),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this JSON file.")] = None,
) -> None:
    """Time the packed products on a GPU, beside bf16 and beside dequantize-then-multiply."""
    from nibble.bench.kernels import TARGETS, measure

    record = measure(experts, width, hidden, tokens or list(TARGETS))
    print(table(record))
    if out:
        write_record(out, record)


def table(record: dict[str, Any]) -> str:
    lines = [f"{record['hardware']['gpu']}, {record['settings']['experts']} experts, median milliseconds", ""]
    lines.append("weight       pass           routing tokens    bf16 dequant+mm  packed ratio   error target")
    for row in record["products"]:
        ms, target = row["ms"], row["target"]
        verdict = "" if target is None else f"{target:6.2f} {'met' if row['ratio'] <= target else 'missed'}"
        lines.append(
            f"{_size(row):12} {row['pass']:14} {row['routing']:7} {row['tokens']:6} {ms['bf16']:7.3f} "
            f"{ms['dequantize_then_multiply']:10.3f} {ms['packed']:7.3f} {row['ratio']:5.2f} "
            f"{row['error']:7.4f} {verdict}".rstrip()
        )
    lines += [
        "",
        f"A whole layer of experts with LoRA of rank {record['settings']['lora_rank']}, both passes",
    ]
    lines.append("routing tokens    bf16  packed ratio   error")
    lines += [
        f"{row['routing']:7} {row['tokens']:6} {row['ms']['bf16']:7.3f} {row['ms']['packed']:7.3f} "
        f"{row['ratio']:5.2f} {row['error']:7.4f}"
        for row in record["layers"]
    ]
    lines += ["", "weight       quantize dequantize bf16 copy"]
    for row in record["codec"]:
        ms = row["ms"]
        lines.append(f"{_size(row):12} {ms['quantize']:8.3f} {ms['dequantize']:10.3f} {ms['copy']:9.3f}")
    return "\n".join(lines)


def _size(row: dict[str, Any]) -> str:
    return f"{row['shape'][1]} x {row['shape'][2]}"
