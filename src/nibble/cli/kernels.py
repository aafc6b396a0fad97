"""`nibble bench kernels`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nibble.cli.bench import bench
from nibble.system.records import write_record


@bench.command()
def kernels(
    experts: Annotated[int | None, typer.Option(help="Experts on the card.  [default: 64]")] = None,
    width: Annotated[int | None, typer.Option(help="An expert's inner width.  [default: 2048]")] = None,
    hidden: Annotated[int | None, typer.Option(help="The model's width.  [default: 6144]")] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(help="Tokens an expert; repeat it for several. [default: 1 4 16 64 256 1024]"),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this JSON file.")] = None,
) -> None:
    """Time the packed products on a GPU, beside bf16, dequantizing, and humming-kernels if it is installed.

    With no size given, it takes GLM-5.2's experts and then Qwen3-30B-A3B's.
    """
    from nibble.bench.kernels import MIXTURES, TARGETS, measure

    given = experts, width, hidden
    a, b, c = (usual if size is None else size for size, usual in zip(given, MIXTURES[0], strict=True))
    record = measure(MIXTURES if given == (None,) * 3 else [(a, b, c)], tokens or list(TARGETS))
    print(table(record))
    if out:
        write_record(out, record)


def table(record: dict[str, Any]) -> str:
    lines = [f"{record['hardware']['gpu']}, median milliseconds", ""]
    lines.append(
        f"{'weight':17} pass           routing tokens    bf16 dequant+mm humming  packed ratio   error target"
    )
    for row in record["products"]:
        ms, target = row["ms"], row["target"]
        humming = f"{ms['humming']:.3f}" if "humming" in ms else "-"
        verdict = "" if target is None else f"{target:6.2f} {'met' if row['ratio'] <= target else 'missed'}"
        lines.append(
            f"{_size(row):17} {row['pass']:14} {row['routing']:7} {row['tokens']:6} {ms['bf16']:7.3f} "
            f"{ms['dequantize_then_multiply']:10.3f} {humming:>7} {ms['packed']:7.3f} {row['ratio']:5.2f} "
            f"{row['error']:7.4f} {verdict}".rstrip()
        )
    lines += [
        "",
        f"A whole layer of experts with LoRA of rank {record['settings']['lora_rank']}, both passes",
    ]
    lines.append(f"{'weight':17} routing tokens    bf16  packed ratio   error")
    lines += [
        f"{_size(row):17} {row['routing']:7} {row['tokens']:6} {row['ms']['bf16']:7.3f} "
        f"{row['ms']['packed']:7.3f} "
        f"{row['ratio']:5.2f} {row['error']:7.4f}"
        for row in record["layers"]
    ]
    lines += ["", f"{'weight':17} quantize dequantize bf16 copy"]
    for row in record["codec"]:
        ms = row["ms"]
        lines.append(f"{_size(row):17} {ms['quantize']:8.3f} {ms['dequantize']:10.3f} {ms['copy']:9.3f}")
    return "\n".join(lines)


def _size(row: dict[str, Any]) -> str:
    return " x ".join(map(str, row["shape"]))
