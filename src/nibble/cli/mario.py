"""`nibble base`, `play`, `demos`, `sighted-trial` and `mario-files`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nibble.cli.flags import Config, Overrides, Seed, Steps
from nibble.errors import Refusal
from nibble.system.extras import install_extra
from nibble.system.files import write_text
from nibble.system.records import holds_record, require_replaceable, write_record

commands = typer.Typer()

PROMPT = "Play {level}."


class EngineChoice(StrEnum):
    FAST = "fast"
    NES_PY = "nes-py"


class Kind(StrEnum):
    SFT = "sft"
    OPENING = "opening"
    PRETRAINING = "pretraining"
    SIGHTED = "sighted"


EngineOption = Annotated[EngineChoice, typer.Option(help="The emulator.")]
Levels = Annotated[
    list[str] | None, typer.Option("--level", help="A level; may be repeated.  [default: 1-1]")
]


@commands.command()
def base(
    out: Annotated[Path, typer.Option(help="The model folder to write.")],
    data: Annotated[Path | None, typer.Option(help="Chats to learn.  [default: random Mario plans]")] = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Make a small model of GLM-5.2's architecture, and pre-train it."""
    from nibble.data import Chat, read_chats
    from nibble.experiment.settings import BaseSettings

    settings = BaseSettings.load(config, overrides or (), steps=steps, seed=seed)
    if data:
        chats = read_chats(data)
    else:
        from nibble.tasks.mario import MarioTask
        from nibble.tasks.mario.demos import pretraining_chats

        rows = pretraining_chats(MarioTask(**dict(settings.mario)), settings.examples, settings.seed)
        chats = [Chat(row["messages"], "a random plan") for row in rows]
    from nibble.experiment.base.pretraining import make_base

    make_base(out, chats, settings)
    print(f"Wrote {out}")


@commands.command()
def play(
    plan: Annotated[Path, typer.Argument(metavar="PLAN.json")],
    engine: EngineOption = EngineChoice.FAST,
    gif: Annotated[Path | None, typer.Option(help="Film the plan, with nes-py.")] = None,
    gif_mb: Annotated[float, typer.Option(min=0, help="Leave out frames to stay under this size.")] = 1.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    out: Annotated[Path | None, typer.Option(help="Write the verdict to this JSON file.")] = None,
) -> None:
    """Play a Mario plan, and say how far it gets. nes-py confirms a win."""
    from nibble.tasks.mario.plans import read_plan
    from nibble.tasks.mario.verdict import judge

    parsed = read_plan(plan)
    _check_outputs(gif, out, keep=plan)
    verdict = judge(parsed, engine.value, gif, gif_mb * 1e6)
    if out:
        write_record(out, verdict)
    if as_json:
        print(json.dumps(verdict))
        return
    ending = "reached the flag" if verdict["flag"] else "died" if verdict["dead"] else "ran out of inputs"
    unconfirmed = verdict["flag"] and verdict["engine"] == "fast"
    print(
        f"{verdict['level']}: {ending} after {verdict['frames']} frames, furthest x = {verdict['x']} "
        f"({verdict['engine']}{'; nes-py is not installed to confirm it' if unconfirmed else ''})"
    )


@commands.command()
def demos(
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    kind: Annotated[
        Kind, typer.Option(help="The stage that they are for. `opening` is for SFT: copies of one plan.")
    ] = Kind.SFT,
    seed: int = 0,
    count: Annotated[
        int | None, typer.Option(help="[default: 64 for sft and opening, otherwise 1600]")
    ] = None,
    levels: Levels = None,
    prompt: Annotated[str, typer.Option(help="The user's message, as in mario.prompt.")] = PROMPT,
    engine: EngineOption = EngineChoice.FAST,
) -> None:
    """Write chats of random Mario plans, none of which reaches x = 1000, or of random sighted turns."""
    from nibble.tasks.mario import MarioTask
    from nibble.tasks.mario.demos import holds_demos, opening_chats, pretraining_chats, sft_chats
    from nibble.tasks.mario.sighted.demos import form_chats, holds_form_chats

    _check_outputs(out)
    require_replaceable(out, holds_demos(out) or holds_form_chats(out))
    if count is None:
        count = 64 if kind in (Kind.SFT, Kind.OPENING) else 1600
    if kind == Kind.SIGHTED:
        if levels or prompt != PROMPT:
            raise Refusal("sighted chats are made without the game, and take no --level or --prompt")
        chats = form_chats(count, seed)
    else:
        task = MarioTask(levels or ["1-1"], engine.value, prompt)
        if kind == Kind.PRETRAINING:
            chats = pretraining_chats(task, count, seed)
        else:
            chats = (sft_chats if kind == Kind.SFT else opening_chats)(task, seed, count)
    write_text(out, "".join(json.dumps(chat) + "\n" for chat in chats))
    print(f"Wrote {len(chats)} chats to {out}")


@commands.command()
def sighted_trial(
    model: Annotated[str, typer.Option(help="A Hugging Face folder or Hub name, NVFP4 or not.")],
    blind: Annotated[Path, typer.Option(metavar="PLAN.json", help="The blind plan to compare with.")],
    adapter: Annotated[Path | None, typer.Option(help="An adapter folder.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write the results to this JSON file.")] = None,
    plan: Annotated[Path | None, typer.Option(help="Write the furthest game on 1-1 as a plan.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting.")
    ] = None,
) -> None:
    """Have a sighted Mario, and players who cannot see, play from starts that RL never draws."""
    from nibble.experiment.settings import TrialSettings
    from nibble.tasks.mario import referee
    from nibble.tasks.mario.plans import read_plan

    settings, blind_plan = TrialSettings.load(None, overrides or ()), read_plan(blind)
    _check_outputs(out, plan, keep=blind)
    for path, keys in ((out, ("referee", "levels")), (plan, ("level", "inputs"))):
        if path:
            require_replaceable(path, holds_record(path, keys))
    if settings.refereed and not referee.is_installed():
        raise Refusal(f"the referee needs nes-py: {install_extra('mario')}, or give --set refereed=0")
    from nibble.api.generation import open_template
    from nibble.checkpoint import locate
    from nibble.experiment.sighted.trial import describe, run_trial

    template = open_template(locate(model), adapter, settings)
    record, furthest = run_trial(model, adapter, template, blind_plan, settings)
    print(describe(record))
    if out:
        write_record(out, record)
    if plan:
        write_record(plan, furthest.to_json())


@commands.command()
def mario_files(
    out: Annotated[Path, typer.Option(help="The folder to write, or to add levels to.")],
    levels: Levels = None,
) -> None:
    """Copy the game for a machine that cannot install nes-py."""
    from nibble.tasks.mario.game_files import VARIABLE, write_game

    if out.exists() and not out.is_dir():
        raise Refusal(f"{out} is a file, not a folder")
    write_game(out, levels or ["1-1"])
    print(f"Wrote {out}. Set {VARIABLE} to its copy. It holds the game's ROM: do not commit or publish it.")


def _check_outputs(*paths: Path | None, keep: Path | None = None) -> None:
    taken = {keep.resolve()} if keep else set()
    for path in filter(None, paths):
        if path.is_dir():
            raise Refusal(f"{path} is a folder, not a file to write")
        if path.resolve() in taken:
            raise Refusal(f"{path} is named twice, and one use would overwrite the other")
        taken.add(path.resolve())
