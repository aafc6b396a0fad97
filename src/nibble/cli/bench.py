"""`nibble bench`: each benchmark measures nibble beside a peer, in one run."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nibble.cli.checkpoints import MODEL_HELP, Calibration, CalibrationTokens, Rounding
from nibble.errors import Refusal
from nibble.system.records import holds_record, write_record

commands = typer.Typer(help="Measure a part of nibble beside its peer.", no_args_is_help=True)

Out = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results to this JSON file.")]
PARTS = ("sampling", "training", "prefill", "rl", "trl")


@commands.command()
def steps(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="qwen3-30b, qwen3.5-35b, glm52, gpt-oss-20b, gemma4-26b, or a model whose config to take; "
            "may be repeated.  [default: the first three]"
        ),
    ] = None,
    part: Annotated[
        list[str] | None,
        typer.Option(
            help="sampling, training, prefill, rl, or trl for TRL's GRPO; may be repeated.  "
            "[default: the first two]"
        ),
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(help="Samples at a time; may be repeated.  [default: 16 64 256, or 16 for glm52]"),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    peers: Annotated[
        bool, typer.Option(help="Time transformers too, and Unsloth if it is installed.")
    ] = True,
    peer: Annotated[list[str] | None, typer.Option(help="Time only this peer; may be repeated.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A training setting; may be repeated."),
    ] = None,
    variant: Annotated[
        list[str] | None,
        typer.Option(
            help="Also time SFT with these settings, as in 'model.fused=false card_gb=40'; may be repeated."
        ),
    ] = None,
    profile: Annotated[bool, typer.Option(help="Say where the time of each step of SFT goes.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the results to this JSON file, or add them to it."),
    ] = None,
) -> None:
    """Time whole steps with random weights, beside transformers and beside what the memory's speed allows."""
    if unknown := set(part or ()) - set(PARTS):
        raise Refusal(f"--part takes {', '.join(PARTS)}, not {min(unknown)!r}")
    from nibble.bench.steps import TABLES, added_to, measure
    from nibble.bench.steps.peers import usual_peers
    from nibble.bench.steps.printing import table

    earlier = json.loads(out.read_bytes()) if out and holds_record(out, TABLES) else {}
    for record in measure(
        shape or ["qwen3-30b", "qwen3.5-35b", "glm52"],
        part or PARTS[:2],
        rows or (),
        layers,
        (peer or usual_peers()) if peers else (),
        overrides or (),
        variant or (),
        profile,
    ):
        if out:
            write_record(out, added_to(earlier, record))
    print(table(record))


@commands.command()
def jobs(
    job: Annotated[
        list[str] | None,
        typer.Option(help="Such as sft-defaults or rl-agent; may be repeated.  [default: all]"),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="qwen3-30b, qwen3.5-35b, or a model whose config to take; may be repeated."),
    ] = None,
    held_to: Annotated[
        list[float] | None,
        typer.Option(min=0, help="Leave a job this many GB of the GPU, or all at 0; may be repeated."),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    shrink: Annotated[int, typer.Option(min=1, help="Divide the jobs' lengths by this, as for a CPU.")] = 1,
    cold: Annotated[
        bool,
        typer.Option("--cold", help="Run each job with no kernel compiled, and then time a second start."),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the results to this JSON file, or add them to it."),
    ] = None,
) -> None:
    """Run whole jobs through the command line with random weights: their time, memory and disk."""
    from nibble.bench.jobs import added_to, choose, measure, table

    earlier = json.loads(out.read_bytes()) if out and holds_record(out, ("card", "jobs")) else {}
    for record in measure(choose(job or (), shape or (), held_to or ()), layers, shrink, cold):
        if out:
            write_record(out, added_to(earlier, record))
    print(table(record))
    if any(row["status"] for row in record["jobs"]):
        raise typer.Exit(1)


@commands.command()
def serve(
    shape: Annotated[
        str, typer.Option(help="qwen3-30b, qwen3.5-35b, or a model whose config to take.")
    ] = "qwen3-30b",
    clients: Annotated[int, typer.Option(min=1, help="Each sends two requests, one after the other.")] = 256,
    tokens: Annotated[int, typer.Option(min=2, help="In each answer.")] = 256,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    out: Out = None,
) -> None:
    """Time `nibble serve` over HTTP with random weights, beside the engine alone on the same requests."""
    from nibble.endpoint import require_extra

    require_extra("nibble bench serve", "google.protobuf")
    from nibble.bench.serving import measure, table

    print(table(record := measure(shape, clients, tokens, layers)))
    if out:
        write_record(out, record)


@commands.command()
def peers(
    model: Annotated[
        list[str] | None,
        typer.Option(help="A bf16 model, or small-moe; repeat it for several. [default: SmolLM2, small-moe]"),
    ] = None,
    job: Annotated[list[str] | None, typer.Option(help="grpo or sft. [default: both]")] = None,
    trl: Annotated[
        list[str] | None,
        typer.Option(help="TRL's options, joined by commas; may be repeated. The manual lists them."),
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
    out: Out = None,
) -> None:
    """Time a step of GRPO and of SFT, and measure their memory, beside TRL with PEFT."""
    from nibble.bench.peers import JOBS, MODELS, TRL_AT_ITS_BEST, measure, table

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
    record = measure(model or MODELS, job or JOBS, trl or TRL_AT_ITS_BEST, sizes)
    _show(record, table(record), out)


@commands.command()
def kernels(
    experts: Annotated[int | None, typer.Option(help="Experts on the GPU.  [default: 64]")] = None,
    width: Annotated[int | None, typer.Option(help="An expert's inner width.  [default: 2048]")] = None,
    hidden: Annotated[int | None, typer.Option(help="The model's width.  [default: 6144]")] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(help="Tokens an expert; repeat it for several. [default: 1 4 16 64 256 1024]"),
    ] = None,
    out: Out = None,
) -> None:
    """Time the NVFP4 products on a GPU, beside bf16, dequantizing, and humming-kernels if it is installed.

    With no size given, it takes GLM-5.2's experts and then Qwen3-30B-A3B's.
    """
    from nibble.bench.kernels import MIXTURES, TOKENS, measure, table

    given = experts, width, hidden
    a, b, c = (usual if size is None else size for size, usual in zip(given, MIXTURES[0], strict=True))
    record = measure(MIXTURES if given == (None,) * 3 else [(a, b, c)], tokens or TOKENS)
    _show(record, table(record), out)


@commands.command()
def attention(
    model: Annotated[str, typer.Option(help="Whose shapes to take.")] = "glm52",
    tp: Annotated[int, typer.Option(min=1, help="The process ranks that divide the heads.")] = 4,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Repeat it for several.  [default: 2048 to 16384, or 1024 on a CPU]"),
    ] = None,
    out: Out = None,
) -> None:
    """Peak memory of sparse attention, forward and backward, beside Megatron's reference."""
    from nibble.bench.attention import measure, table
    from nibble.memory.fit import choose_device
    from nibble.memory.setup import read_setup
    from nibble.model.layers.latent import LatentAttention
    from nibble.train.settings import TrainSettings

    settings = TrainSettings.load(None, [f"model.parallel.tp={tp}"])
    architecture, device = read_setup(model, settings, 1).architecture, choose_device(settings.model)
    if not isinstance(architecture.attention, LatentAttention) or not architecture.attention.indexer:
        raise Refusal(f"{model} has no sparse attention to measure")
    architecture.check_layout(settings.model.parallel)
    lengths = tokens or ([2048, 4096, 8192, 16384] if device == "cuda" else [1024])
    record = measure(architecture.attention, tp, lengths, device)
    _show(record, table(record), out)


@commands.command()
def quantize(out: Out = None) -> None:
    """CPU speed beside torchao, and how time and memory grow with a checkpoint's size."""
    from nibble.bench.quantize import measure, table

    _show(record := measure(), table(record), out)


@commands.command()
def perplexity(
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: Annotated[int, typer.Option(min=2, help="How much of the text to score.")] = 16384,
    out: Out = None,
) -> None:
    """A model's perplexity before and after `nibble quantize`."""
    from nibble.bench.perplexity import measure, table

    _show(record := measure(model, tokens), table(record), out)


@commands.command()
def rounding(
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    method: Annotated[list[Rounding] | None, typer.Option(help="May be repeated.  [default: all]")] = None,
    tokens: Annotated[
        int,
        typer.Option(
            min=2, max=65536, help="To score, of prose and of code each, rounded up to windows of 512."
        ),
    ] = 4096,
    keep: Annotated[Path | None, typer.Option(help="A new folder in which to leave the checkpoints.")] = None,
    peer: Annotated[bool, typer.Option("--peer", help="Also ModelOpt's GPTQ, for a dense model.")] = False,
    calibration: Calibration = None,
    seed: Annotated[int, typer.Option(help="Of the calibration text.")] = 0,
    out: Out = None,
) -> None:
    """Each way of rounding: its KL from the source on prose and on code, its time and its memory."""
    from nibble.bench.rounding import measure, table
    from nibble.quantization.settings import RoundingSettings

    methods = [choice.value for choice in dict.fromkeys(method or Rounding)]
    text = RoundingSettings(calibration=calibration, seed=seed)
    _show(record := measure(model, methods, tokens, keep, peer, text), table(record), out)


@commands.command()
def calibration(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="qwen3-30b, glm52, or a model whose config to take; may be repeated.  [default: both]"
        ),
    ] = None,
    layers: Annotated[int, typer.Option(min=1, help="It times this many, and twice as many.")] = 1,
    tokens: CalibrationTokens = None,
    out: Out = None,
) -> None:
    """The time and memory of calibrating a layer with random weights, and a projection for the model."""
    from nibble.bench.rounding.layers import measure, table

    _show(record := measure(shape or ["qwen3-30b", "glm52"], layers, tokens), table(record), out)


@commands.command()
def emulator(
    plans: Annotated[int, typer.Option(min=1, help="How many plans to play.")] = 200,
    seed: int = 0,
    out: Out = None,
) -> None:
    """The headless Mario core beside nes-py: speed and agreement."""
    from nibble.bench.emulator import measure, table

    _show(record := measure(plans, seed), table(record), out)


def _show(record: dict[str, Any], table: str, out: Path | None) -> None:
    print(table)
    if out:
        write_record(out, record)
