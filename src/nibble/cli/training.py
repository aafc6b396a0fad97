"""`nibble base`, `sft`, `rl` and `generate`. Each checks what it can before it imports torch."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from nibble.errors import Refusal
from nibble.files import write_json

commands = typer.Typer()

Model = Annotated[str, typer.Option(help="A Hugging Face folder or Hub name, NVFP4 or not.")]
Out = Annotated[Path, typer.Option(help="The folder to write. A run that is already there is resumed.")]
Adapter = Annotated[Path | None, typer.Option(help="Start from this adapter folder.")]
Steps = Annotated[int | None, typer.Option(help="Train up to this step.")]
Seed = Annotated[int | None, typer.Option(help="Decides every random draw.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start over instead of resuming.")]
Gpus = Annotated[int, typer.Option(min=1, help="Start this many ranks.")]
States = Annotated[
    Path | None, typer.Option(help="Keep saved state here, under a hash of the run, until the run ends.")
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
    from nibble.train.data import Chat, read_chats
    from nibble.train.settings import BaseSettings

    settings = BaseSettings.load(config, overrides or (), steps=steps, seed=seed)
    if data:
        chats = read_chats(data)
    else:
        from nibble.tasks.mario import MarioTask
        from nibble.tasks.mario.demos import pretraining_chats

        rows = pretraining_chats(MarioTask(**dict(settings.mario)), settings.examples, settings.seed)
        chats = [Chat(row["messages"], "a random plan") for row in rows]
    from nibble.train.base import make_base

    make_base(out, chats, settings)
    print(f"Wrote {out}")


@commands.command()
def sft(
    model: Model,
    data: Annotated[Path, typer.Option(help="Chats, in JSON Lines.")],
    out: Out,
    adapter: Adapter = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: Gpus = 1,
    states: States = None,
) -> None:
    """Fine-tune a LoRA on chats."""
    from nibble.train.data import read_chats
    from nibble.train.settings import SftSettings

    settings = SftSettings.load(config, overrides or (), steps=steps, seed=seed)
    chats = read_chats(data)
    _prepare(adapter, gpus)
    from nibble.train.run import Job
    from nibble.train.sft import train_sft

    train_sft(Job(model, out, adapter, fresh, states), chats, settings)
    if _is_first_rank():
        print(f"Wrote {out / 'adapter'}")


@commands.command()
def rl(
    model: Model,
    task: Annotated[str, typer.Option(help="mario")],
    out: Out,
    adapter: Adapter = None,
    steps: Steps = None,
    seed: Seed = None,
    config: Config = None,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: Gpus = 1,
    states: States = None,
    plan: Annotated[
        Path | None, typer.Option(help="Where Mario's greedy plan goes.  [default: OUT/final_plan.json]")
    ] = None,
) -> None:
    """Train a LoRA by reinforcement learning: DAPO unless the settings say otherwise."""
    from nibble.tasks.mario import MarioTask
    from nibble.train.settings import RlSettings

    settings = RlSettings.load(config, overrides or (), steps=steps, seed=seed)
    if task != "mario":
        raise Refusal(f"unknown task {task!r}; the tasks are: mario")
    _prepare(adapter, gpus)
    mario = MarioTask(**dict(settings.mario))
    from nibble.train.rl import train_rl
    from nibble.train.run import Job

    greedy = train_rl(Job(model, out, adapter, fresh, states), mario, settings)["greedy"]
    if _is_first_rank():
        plan = plan or out / "final_plan.json"
        write_json(plan, mario.plan_file(mario.prompts[0], greedy["text"]))
        print(
            f"Wrote {out / 'adapter'}. Its greedy plan scores {greedy['reward']:g}; "
            f"`nibble play {plan} --engine nes-py` referees it."
        )


@commands.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="The user's message.")],
    model: Model,
    adapter: Annotated[Path | None, typer.Option(help="An adapter folder.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    samples: Annotated[int, typer.Option(min=1)] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    max_tokens: Annotated[int, typer.Option(min=1)] = 256,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Print what a model, with or without an adapter, answers."""
    _prepare(adapter, gpus=1)
    from nibble.checkpoint import locate
    from nibble.model.load import load_model
    from nibble.rollout import Sampling
    from nibble.rollout.embedded import EmbeddedSampler
    from nibble.train.settings import TrainSettings
    from nibble.train.template import Template

    template = Template(locate(model), TrainSettings().template_options)
    messages = [
        {"role": role, "content": text}
        for role, text in (("system", system), ("user", prompt))
        if text is not None
    ]
    sampling = Sampling(max_tokens, template.stop_tokens, temperature)
    [rollouts] = EmbeddedSampler(load_model(model, adapter)).sample(
        [template.prompt(messages)], samples, sampling, seed
    )
    print("\n\n".join(template.decode(rollout.tokens) for rollout in rollouts))


def _prepare(adapter: Path | None, gpus: int) -> None:
    """With several ranks, this process becomes torchrun, which runs the same command once for each."""
    if adapter and not adapter.is_dir():
        raise Refusal(f"there is no adapter folder {adapter}")
    if gpus > 1 and "LOCAL_RANK" not in os.environ:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={gpus}",
        ]
        os.execv(sys.executable, [sys.executable, *launcher, "-m", "--", "nibble", *sys.argv[1:]])


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
