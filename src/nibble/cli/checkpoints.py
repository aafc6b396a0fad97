"""`nibble quantize`, `dequantize`, `inspect` and `export`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nibble.cli.rounding_tables import print_fidelity, print_layers, print_merge
from nibble.errors import Refusal
from nibble.system.model_places import require_adapter, require_model
from nibble.system.progress import notice

commands = typer.Typer()

MODEL_HELP = "A model folder or a Hub name."
Source = Annotated[str, typer.Argument(metavar="SRC", help=MODEL_HELP)]
Target = Annotated[Path, typer.Argument(metavar="DST", help="A new folder.")]


class Format(StrEnum):
    MODELOPT = "modelopt"
    COMPRESSED_TENSORS = "compressed-tensors"


class Pack(StrEnum):
    EXPERTS = "experts"
    ALL = "all"


class Consumer(StrEnum):
    PEFT = "peft"
    SGLANG = "sglang"
    VLLM = "vllm"


class Merge(StrEnum):
    BF16 = "bf16"
    FP32 = "fp32"
    NVFP4 = "nvfp4"


class Rounding(StrEnum):
    NEAREST = "nearest"
    SEARCH = "search"
    CALIBRATED = "calibrated"


class MergeRounding(StrEnum):
    NEAREST = "nearest"
    SEARCH = "search"
    STOCHASTIC = "stochastic"
    CALIBRATED = "calibrated"


Calibration = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Chats, prompts or plain text. By default a merge takes its run's, or the model writes its own.",
    ),
]
CalibrationTokens = Annotated[
    int | None, typer.Option(help="How much text to calibrate on.  [default: 16384, more for a MoE]")
]
Seed = Annotated[int, typer.Option(help="Of the calibration text, and of a merge's chances.")]


@commands.command()
def quantize(
    source: Source,
    target: Target,
    layout: Annotated[Format, typer.Option("--format", help="How the output is stored.")] = Format.MODELOPT,
    pack: Annotated[
        Pack | None,
        typer.Option(help="Routed experts, or all linear layers. By default experts, if it has any."),
    ] = None,
    rounding: Annotated[
        Rounding | None,
        typer.Option(
            help="search picks better scales; calibrated also runs the model, and is best.  "
            "[default: calibrated if it takes under 30 minutes, or else search]"
        ),
    ] = None,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = None,
    activation_scales: Annotated[
        bool,
        typer.Option("--activation-scales", help="Calibrate for servers that use 4-bit activations too."),
    ] = False,
    seed: Seed = 0,
) -> None:
    """Quantize a model's weights to NVFP4. Run again, it resumes."""
    require_model(source)
    from nibble.checkpoint import Checkpoint
    from nibble.checkpoint.inspection import describe
    from nibble.quantization import jobs
    from nibble.quantization.settings import RoundingSettings

    settings = RoundingSettings.load(
        rounding=rounding and rounding.value,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        activation_scales=activation_scales,
        seed=seed,
    )
    report = jobs.quantize(source, target, layout.value, pack.value if pack else None, settings)
    if report["modules"]:
        print_layers(report, relative_error="relative error")
    else:
        print("The quantized weights were copied as they are.")
    if "kl" in report:
        print_fidelity(report, "the source", "nearest")
    summary = describe(Checkpoint.open(target), read_values=False)
    print(f"{target}: {_headline(summary)}")
    for line in summary["problems"] + summary["warnings"]:
        notice(f"warning: {line}")


@commands.command()
def dequantize(source: Source, target: Target) -> None:
    """Dequantize a model into a bf16 folder that transformers loads."""
    require_model(source)
    from nibble.checkpoint.convert import dequantize_checkpoint

    dequantize_checkpoint(source, target)
    print(f"{target}: bf16")


@commands.command()
def inspect(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Do not read the weights to look for NaN.")] = False,
) -> None:
    """Show a model's layout, what is quantized, its bits per weight, any fault, and whether it trains."""
    require_model(model)
    from nibble.checkpoint import Checkpoint
    from nibble.checkpoint.inspection import describe
    from nibble.model.readiness import readiness

    summary = describe(checkpoint := Checkpoint.open(model), read_values=not quick) | readiness(checkpoint)
    summary["trainable"] = not (summary["obstacles"] or summary["problems"])
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        print(f"{model}: {_headline(summary)}\n")
        width = max(len(group["name"]) for group in summary["groups"])
        print(f"{'weights':{width}}  {'stored as':9} {'tensors':>8} {'parameters':>16} {'bits':>6}")
        for group in summary["groups"]:
            bits = 8 * group["bytes"] / max(group["parameters"], 1)
            counts = f"{group['tensors']:8,} {group['parameters']:16,} {bits:6.2f}"
            print(f"{group['name']:{width}}  {group['storage']:9} {counts}")
        findings = [f"{kind}: {line}" for kind in ("problem", "warning") for line in summary[f"{kind}s"]]
        print("", *findings or [f"weights: Nothing wrong{' in the headers' if quick else ''}."], sep="\n")
        verdicts = [f"Not possible: {cause}" for cause in summary["obstacles"] or summary["problems"][:1]]
        for verdict in verdicts or ["; ".join([f"Possible, as {summary['family']}", *summary["notes"]])]:
            print(f"training: {verdict}.")
    if problems := summary["problems"]:
        raise Refusal(problems[0] + (f" (and {len(problems) - 1} more problems)" if problems[1:] else ""))


@commands.command()
def export(
    adapter: Annotated[Path, typer.Option(help="The adapter folder of a training run.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    model: Annotated[str | None, typer.Option(help=f"{MODEL_HELP}  [default: the adapter's base]")] = None,
    consumer: Annotated[
        Consumer | None, typer.Option("--for", help="What will load it; by default PEFT.")
    ] = None,
    keep_shared: Annotated[
        bool,
        typer.Option(
            "--keep-shared",
            help="For SGLang, store a factor that experts share only once. SGLang then needs a flag.",
        ),
    ] = False,
    merge: Annotated[Merge | None, typer.Option(help="Write a whole model with the adapter added.")] = None,
    rounding: Annotated[
        MergeRounding | None,
        typer.Option(help="Of a merge.  [default: calibrated into nvfp4, stochastic into bf16]"),
    ] = None,
    calibration: Calibration = None,
    calibration_tokens: CalibrationTokens = None,
    seed: Seed = 0,
) -> None:
    """Write an adapter for PEFT, SGLang or vLLM, or merge it into its model."""
    require_adapter(adapter)
    if model:
        require_model(model)
    from nibble.checkpoint.export import export_adapter
    from nibble.quantization import jobs
    from nibble.quantization.settings import RoundingSettings

    if merge and (consumer or keep_shared):
        raise Refusal("--for writes an adapter and --merge a whole model: give one of them")
    settings = RoundingSettings.load(
        rounding=rounding and rounding.value,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        seed=seed,
    )
    if merge:
        print_merge(out, jobs.merge(model, adapter, out, merge.value, settings))
        return
    if settings.chosen:
        raise Refusal(f"{settings.chosen} is for --merge nvfp4; an adapter is written as it is")
    written = export_adapter(model, adapter, out, (consumer or Consumer.PEFT).value, keep_shared)
    print(f"{out}: an adapter of LoRA rank {written.rank} for {consumer or Consumer.PEFT}")
    if written.shared_outer:
        notice("Keep --experts-shared-outer-loras: without it, SGLang may answer wrongly and give no error.")


def _headline(summary: dict[str, Any]) -> str:
    share = summary["packed_parameters"] / max(summary["parameters"], 1)
    return (
        f"{summary['layout']}, {summary['parameters']:,} parameters, {share:.1%} quantized, "
        f"{summary['bits_per_weight']:.2f} bits per weight, {summary['bytes'] / 1e9:.3g} GB"
    )
