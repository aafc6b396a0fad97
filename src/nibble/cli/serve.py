"""`nibble serve`."""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from nibble.cli.flags import Gpus
from nibble.cli.ranks import start_ranks
from nibble.errors import Refusal
from nibble.system.model_places import model_folder

commands = typer.Typer()

ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
PORTS = {"embedded": 8000, "sglang": 30000}


@commands.command()
def serve(
    model: Annotated[str, typer.Option(help="A Hugging Face folder or Hub name.")],
    adapter: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]DIR", help="An adapter to serve as a model of its own; may be repeated."
        ),
    ] = None,
    train: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also speak Tinker's protocol, and keep its checkpoints here."),
    ] = None,
    engine: Annotated[
        Literal["embedded", "sglang"] | None,
        typer.Option(
            help="`sglang` is for `nibble rl --sampler URL`.  "
            "[default: sglang if it is installed and NIBBLE_SGLANG_KEY is set, else embedded]"
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a key, in NIBBLE_API_KEY.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="0 takes a free one.  [default: 8000, or SGLang's 30000]"),
    ] = None,
    gpus: Gpus = 1,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A setting of the server, or for SGLang, sglang.* or lora.*."
        ),
    ] = None,
) -> None:
    """Serve a model and its adapters over OpenAI's API and Tinker's, or run SGLang for `nibble rl`."""
    own = [
        flag
        for flag, is_given in {"--adapter": adapter, "--train": train, "--gpus": gpus > 1}.items()
        if is_given
    ]
    engine = engine or ("sglang" if not own and _sglang_is_meant(overrides or ()) else "embedded")
    port = PORTS[engine] if port is None else port
    if engine == "embedded":
        _run_embedded(model, adapter or (), train, host, port, gpus, overrides or ())
    elif own:
        raise Refusal(f"{own[0]} is for --engine embedded; SGLang gets its adapter from `nibble rl`")
    else:
        _run_sglang(model, host, port, overrides or ())


def _sglang_is_meant(overrides: Sequence[str]) -> bool:
    from nibble.sampling.sglang import server
    from nibble.sampling.sglang.settings import SglangSettings
    from nibble.system.progress import notice

    if any(override.lstrip().startswith("sglang") for override in overrides):
        return True
    if not os.environ.get(server.KEY_VARIABLE):
        return False
    server.given_key()
    try:
        server.find_python(SglangSettings())
    except Refusal:
        if not os.environ.get(server.PYTHON_VARIABLE):
            notice(f"{server.KEY_VARIABLE} is set, but SGLang is not installed. The embedded engine serves.")
            return False
    return True


def _run_embedded(
    model: str,
    adapters: Sequence[str],
    train: Path | None,
    host: str,
    port: int,
    gpus: int,
    overrides: Sequence[str],
) -> None:
    from nibble.endpoint import require_extra
    from nibble.server.names import name_adapters
    from nibble.server.settings import ServerSettings
    from nibble.system.terminal import print_text

    settings = ServerSettings.load(None, overrides)
    require_extra("nibble serve", "google.protobuf")
    name_adapters(settings.name or model, adapters)
    model_folder(model)  # The Hub is not asked before the key and the port are checked.
    start_ranks(gpus)
    from nibble.server.running import Server

    server = Server(model, adapters, settings, host, port, train)

    def stop() -> None:
        if len(received) > 1:  # The first waits for the training calls that are queued.
            raise SystemExit(128 + received[0])
        server.stop()

    received: list[int] = []
    _catch_signals(received, stop)
    with server.listening() as worker:
        if server.url:
            print_text(f"Serving {', '.join(server.models)} at {server.url}/v1")
        if server.url and train:
            print_text(f"For Tinker's client, set TINKER_BASE_URL={server.url}")
        worker.run()
    raise typer.Exit(128 + received[0] if received and server.url else 0)


def _run_sglang(model: str, host: str, port: int, overrides: Sequence[str]) -> None:
    from nibble.sampling.sglang.server import Server, find_python, free_port, given_key
    from nibble.sampling.sglang.settings import ServeSettings

    settings, key = ServeSettings.load(None, overrides), given_key()
    find_python(settings.sglang)
    port = free_port(host, port)
    from nibble.checkpoint import locate
    from nibble.sampling.sglang.flags import server_flags

    flags = server_flags(locate(model), settings.lora, settings.sglang)
    server = Server(flags, settings.sglang, host, port, key, sys.stderr)
    received: list[int] = []
    _catch_signals(received, lambda: None)
    try:
        server.start()
        while not received:
            if ending := server.ending():
                raise Refusal(ending)
            time.sleep(0.1)
    finally:
        server.stop()
    raise typer.Exit(128 + received[0])


def _catch_signals(received: list[int], then: Callable[[], None]) -> None:
    """Under nohup, a hang-up stays ignored."""

    def catch(number: int, _: object) -> None:
        received.append(number)
        then()

    for name in ENDING_SIGNALS:
        if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.Signals[name], catch)
