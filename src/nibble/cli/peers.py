"""`nibble bench peers`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nibble.cli.bench import bench
from nibble.system.records import write_record


@bench.command()
def peers(
    model: Annotated[
        list[str] | None,
        typer.Option(help="A bf16 model, or small-moe; repeat it for several. [default: SmolLM2, small-moe]"),
    ] = None,
    job: Annotated[list[str] | None, typer.Option(help="grpo or sft. [default: both]")] = None,
    trl: Annotated[
        list[str] | None,
        typer.Option(
            help="TRL's options, joined by commas; repeat it to try several. See docs/reference/peers.md."
        ),
    ] = None,
    dtype: Annotated[
        Literal["auto", "bf16", "fp32"], typer.Option(help="auto is bf16 where the hardware multiplies it.")
    ] = "auto",
    rank: Annotated[int, typer.Option(min=1, help="Of the LoRA.")] = 16,
    groups: Annotated[int, typer.Option(min=1, help="Prompts to a step of GRPO.")] = 2,
    group_size: Annotated[int, typer.Option(min=2, help="Samples to a prompt.")] = 8,
    chats: Annotated[int, typer.Option(min=1, help="Chats to a step of SFT.")] = 8,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="With the chat template's.")] = 64,
    completion_tokens: Annotated[int, typer.Option(min=2, help="Of every sample and answer.")] = 32,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one to warm up.")] = 3,
    recompute: Annotated[bool, typer.Option(help="Recompute activations, on both sides.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this JSON file.")] = None,
) -> None:
    """Time a step of GRPO and of SFT, and measure their memory, beside TRL with PEFT."""
    from nibble.bench.peers import MODELS, SPEED_UP_TARGETS, TRL_AT_ITS_BEST, measure

    sizes = {
        "dtype": dtype,
        "rank": rank,
        "groups": groups,
        "group_size": group_size,
        "chats": chats,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "steps": steps,
        "recompute": recompute,
    }
    record = measure(model or MODELS, job or list(SPEED_UP_TARGETS), trl or TRL_AT_ITS_BEST, sizes)
    print(table(record, SPEED_UP_TARGETS))
    if out:
        write_record(out, record)


def table(record: dict[str, Any], targets: dict[str, float]) -> str:
    """nibble is held against TRL's fastest try for time, and against its smallest for memory."""
    lines = []
    for row in record["rows"]:
        ours, target = row["nibble"], targets[row["job"]]
        lines += [f"{row['model']}, {row['job']}", f"{'':32}  wall s   CPU s peak GB  tokens LoRA values"]
        for name, side in [("nibble", ours), *((f"TRL {','.join(t['options'])}", t) for t in row["trl"])]:
            lines.append(
                f"{name:32} {side['wall_seconds']:7.3f} {side['cpu_seconds']:7.3f} {side['peak_gb']:7.2f} "
                f"{side['tokens_a_step']:7.0f} {side['lora_values']:11}"
            )
        wall, cpu, peak = (
            min(side[key] for side in row["trl"]) / ours[key]
            for key in ("wall_seconds", "cpu_seconds", "peak_gb")
        )
        lines += [
            f"{'TRL / nibble':32} {wall:7.2f} {cpu:7.2f} {peak:7.2f}",
            f"Target of {target:g} in wall time: {'met' if wall >= target else 'missed'}. "
            f"Lower peak: {'met' if peak > 1 else 'missed'}.\n",
        ]
    return "\n".join(lines).rstrip()
