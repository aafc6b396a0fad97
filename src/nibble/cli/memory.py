"""`nibble memory`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from nibble.errors import Refusal
from nibble.system.model_places import model_folder
from nibble.system.progress import notice
from nibble.system.records import write_record

commands = typer.Typer()

TOKENS_MEASURED_ON_A_CPU = 256


@commands.command()
def memory(
    model: Annotated[
        str,
        typer.Argument(
            help="A folder, a Hub name, glm52, qwen3-30b, qwen3-235b, qwen3.5-35b, gpt-oss-20b or "
            "gemma4-26b. No weight is read."
        ),
    ],
    tp: Annotated[int | None, typer.Option(help="Tensor parallelism.")] = None,
    ep: Annotated[int | None, typer.Option(help="Expert parallelism.")] = None,
    etp: Annotated[int | None, typer.Option(help="Tensor parallelism within an expert.")] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline parallelism.")] = None,
    pack: Annotated[
        Literal["experts", "all", "none"] | None,
        typer.Option(help="What is in NVFP4.  [default: as in the checkpoint]"),
    ] = None,
    layouts: Annotated[int | None, typer.Option(help="Copies of each quantized weight, 1 or 2.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only the first layers.")] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="In a micro-batch.  [default: what a run chooses; to measure, 4096, or 256 on a CPU]"
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, as in training.")
    ] = None,
    rl: Annotated[bool, typer.Option("--rl", help="Plan for RL, with its sampler, rather than SFT.")] = False,
    prompt_tokens: Annotated[int, typer.Option(min=0, help="With --rl, the length of each prompt.")] = 0,
    measure: Annotated[
        bool, typer.Option("--measure", help="Train one process rank here, on random weights.")
    ] = False,
    load: Annotated[
        Literal["balanced", "skewed"],
        typer.Option(help="Skewed gives this process rank's experts twice their share."),
    ] = "balanced",
    compare: Annotated[bool, typer.Option("--compare", help="bf16, two layouts and one.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[Path | None, typer.Option(help="Also write the results to this JSON file.")] = None,
) -> None:
    """Plan the memory of one process rank in training, or measure it."""
    from nibble.train.rl.command_settings import RlCommandSettings
    from nibble.train.settings import TrainSettings

    flags = {"parallel.tp": tp, "parallel.ep": ep, "parallel.etp": etp, "parallel.pp": pp, "layouts": layouts}
    given = [f"model.{key}={value}" for key, value in flags.items() if value is not None]
    settings = (RlCommandSettings if rl else TrainSettings).load(
        None, [*(overrides or ()), *given], micro_batch_tokens=tokens
    )
    if out and out.is_dir():
        raise Refusal(f"{out} is a folder; --out takes the name of a file")
    model_folder(model)  # A bare name may be a shape's, so the Hub is not asked yet.
    from nibble.memory import records
    from nibble.memory.fit import choose_device
    from nibble.memory.setup import read_setup
    from nibble.memory.tables import table

    setup = replace(
        read_setup(model, settings, settings.micro_batch_tokens, layers),
        load=load,
        prompt_tokens=prompt_tokens,
    )
    positions, longest = setup.architecture.max_positions, max(tokens or 0, settings.max_length or 0)
    if isinstance(settings, RlCommandSettings):
        longest = max(longest, prompt_tokens + settings.max_tokens)
        if settings.max_length and not prompt_tokens:
            setup = replace(setup, prompt_tokens=max(settings.longest(positions) - settings.max_tokens, 0))
    if longest > positions:
        notice(
            f"Warning: a run would refuse or cut a sequence of {longest:,} tokens, "
            f"since the model has {positions:,} positions."
        )
    if measure or compare:
        setup = setup.unsplit()
    if isinstance(setup.settings, RlCommandSettings) and not measure:  # As on a file of prompts.
        setup = replace(setup, settings=setup.settings.filling_steps(prompts=2**24))
    if measure or settings.model.device == "cpu":
        setup = replace(setup, device=choose_device(settings.model))
    if measure and setup.device == "cpu" and "micro_batch_tokens" not in settings.model_fields_set:
        setup = replace(setup, tokens=TOKENS_MEASURED_ON_A_CPU)
    record = (records.comparison if compare else records.single)(
        model, setup.repacked(pack) if pack else setup, measure
    )
    if measure and not any(variant["measured"] for variant in record.get("variants", [record])):
        raise Refusal(
            "the weights of one rank do not fit here; without --measure, this lists layouts that fit"
        )
    if out:
        write_record(out, record)
    print(json.dumps(record, indent=2) if as_json else table(record))
