"""`nibble serve`."""

import signal
import sys
import time
from typing import Annotated

import typer

from nibble.errors import Refusal

commands = typer.Typer()

ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


@commands.command()
def serve(
    model: Annotated[str, typer.Option(help="A Hugging Face folder or Hub name.")],
    host: Annotated[str, typer.Option(help="An address that the trainer's node can reach.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 30000,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One of sglang.* or lora.*.")
    ] = None,
) -> None:
    """Run SGLang for `nibble rl --sampler URL`. Both take the admin key from NIBBLE_SGLANG_KEY."""
    from nibble.sampling.sglang.server import Server, find_python, free_port, given_key
    from nibble.sampling.sglang.settings import ServeSettings

    settings, key = ServeSettings.load(None, overrides or ()), given_key()
    find_python(settings.sglang)
    free_port(host, port)
    from nibble.checkpoint import locate
    from nibble.sampling.sglang.flags import server_flags

    flags = server_flags(locate(model), settings.lora, settings.sglang)
    server = Server(flags, settings.sglang, host, port, key, sys.stderr)
    received: list[int] = []
    for name in ENDING_SIGNALS:
        signal.signal(signal.Signals[name], lambda number, _: received.append(number))
    try:
        server.start()
        while not received:
            if ending := server.ending():
                raise Refusal(ending)
            time.sleep(0.1)
    finally:
        server.stop()
    raise typer.Exit(128 + received[0])
