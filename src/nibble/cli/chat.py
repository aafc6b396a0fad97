"""`nibble generate` and `chat`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from nibble.cli.flags import Model, Overrides
from nibble.errors import Refusal
from nibble.system.model_places import require_adapter, require_model
from nibble.system.terminal import print_text

commands = typer.Typer()

HELP = "/undo takes back the last turn, /reset all of them, and /exit ends. A last \\ continues the line."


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
    top_k: Annotated[int, typer.Option(help="Sample among this many likeliest tokens. 0 is all.")] = 0,
    top_p: Annotated[
        float, typer.Option(help="Sample among the likeliest tokens that add up to this.")
    ] = 1.0,
    min_p: Annotated[float, typer.Option(help="Leave out tokens below this share of the likeliest.")] = 0.0,
    stop: Annotated[list[str] | None, typer.Option(help="End after this text; may be repeated.")] = None,
    logprobs: Annotated[
        bool,
        typer.Option("--logprobs", help="Print each answer as JSON, with its tokens' log-probabilities."),
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="model.*, engine.*, or a template's setting in place of the adapter's.",
        ),
    ] = None,
) -> None:
    """Print what a model, with or without an adapter, answers."""
    from nibble import api
    from nibble.sampling.generation import GenerateOptions

    options = GenerateOptions.load(None, overrides or ()).model_dump(exclude_unset=True)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    groups: Any = api.generate(
        model,
        [messages],
        adapter=adapter,
        samples=samples,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        stop=stop,
        logprobs=logprobs,
        **options,
    )
    if logprobs:
        print("\n".join(json.dumps(asdict(sample)) for sample in groups[0]))
    else:
        print_text("\n\n".join(groups[0]))


@commands.command()
def chat(
    model: Model,
    adapter: Annotated[Path | None, typer.Option(help="An adapter folder.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.  [default: 0]")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Of one answer.  [default: 1024]")] = None,
    seed: Annotated[int | None, typer.Option(help="[default: 0]")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among tokens that add up to this.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End after this text; may be repeated.")] = None,
    overrides: Overrides = None,
) -> None:
    """Talk to a model, with or without an adapter. Each line of the input is a turn."""
    from nibble.api.chat import ChatSettings, Conversation, Outgrown
    from nibble.system.progress import notice

    flags = {"temperature": temperature, "max_tokens": max_tokens, "top_k": top_k, "top_p": top_p}
    settings = ChatSettings.load(None, overrides or (), seed=seed, stop=stop or None, **flags)
    if adapter:
        require_adapter(adapter)
    require_model(model)
    conversation, is_typed = Conversation(model, adapter, system, settings), sys.stdin.isatty()
    actions = {"/undo": conversation.undo, "/reset": conversation.reset, "/help": lambda: notice(HELP)}
    if is_typed:
        notice(HELP)
    for text in _messages(_typed_lines() if is_typed else _piped_lines()):
        if text.strip() in ("/exit", "/quit"):
            return
        if action := actions.get(text.strip()):
            action()
            continue
        try:
            conversation.say(text, partial(print_text, end=""))
        except (Refusal, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            advice = "; /undo takes back a turn, and /reset all of them" * isinstance(error, Outgrown)
            notice(f"nibble: {error}{advice}" if isinstance(error, Refusal) else "\nThat turn is taken back.")


def _messages(lines: Iterator[str]) -> Iterator[str]:
    message = ""
    for line in lines:
        message += line.removesuffix("\\") + "\n"
        if not line.endswith("\\"):
            yield from [message[:-1]] if message.strip() else []
            message = ""
    yield from [message[:-1]] if message.strip() else []


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401 (gives `input` editing and a history)

    with suppress(EOFError):
        while True:
            yield input("> ").encode(errors="replace").decode()
    print()


def _piped_lines() -> Iterator[str]:
    """Each is answered before the next is read, so that a program can converse."""
    for number, raw in enumerate(sys.stdin.buffer, 1):
        line = raw.decode("utf-8-sig", errors="surrogateescape")
        if "\0" in line or line.encode(errors="replace").decode() != line:
            raise Refusal(f"line {number} of the input is not UTF-8")
        yield line.rstrip("\r\n")
