"""Opening a sampler on a server that runs, or on a new one, and leaving nothing behind."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nibble.checkpoint import locate
from nibble.model.language_model import LanguageModel
from nibble.model.settings import LoraSettings
from nibble.sampling.sglang.client import Client, check_url
from nibble.sampling.sglang.flags import served_lora, server_flags
from nibble.sampling.sglang.link import Link
from nibble.sampling.sglang.sampler import SglangSampler
from nibble.sampling.sglang.server import LOOPBACK, Server, find_python, free_port, given_key, new_key
from nibble.sampling.sglang.settings import OWN_SERVER, SglangSettings

SHARE_BESIDE_A_TRAINER = 0.5


def check_sglang(where: str, base: str, lora: LoraSettings, settings: SglangSettings) -> None:
    """What `open_sglang` would refuse, as far as that shows before any weight is read."""
    if where == OWN_SERVER:
        find_python(settings)
        server_flags(locate(base, weights=False), lora, settings)
    else:
        check_url(where)
        given_key()
        served_lora(locate(base, weights=False), lora)


@contextmanager
def open_sglang(
    where: str, model: LanguageModel, base: str, settings: SglangSettings, folder: Path
) -> Iterator[SglangSampler]:
    """`where` is a URL or `sglang`. `folder` gets sglang.log, and `sampler/` while this is open."""
    lora, experts = model.lora, model.architecture.experts
    assert lora is not None
    served_lora(locate(base, weights=False), lora)
    routes_shape = (model.architecture.layers, experts.topk) if experts and settings.replay else None
    links: list[Link] = []
    with ExitStack() as exits:

        def connect() -> None:
            server = None
            if where == OWN_SERVER:
                flags = server_flags(locate(base), lora, settings)
                if model.ranks.device.type == "cuda" and not settings.cards:
                    flags += ["--mem-fraction-static", str(SHARE_BESIDE_A_TRAINER)]
                log = exits.enter_context((folder / "sglang.log").open("a", encoding="utf-8"))
                server = Server(flags, settings, LOOPBACK, free_port(), new_key(), log)
            url, key = (server.url, server.key) if server else (where, given_key())
            client = Client(url, key, settings, routes_shape, model.architecture.vocabulary)
            links.append(Link(client, folder.resolve() / "sampler", server, _watch_signals(exits)))
            exits.callback(links[0].close)
            links[0].connect()

        model.ranks.from_first(connect)
        yield SglangSampler(model, base, settings, links[0] if links else None)


def _watch_signals(exits: ExitStack) -> Callable[[], bool]:
    """A run that is told to stop finishes its step first. With the server gone too, it must not wait."""
    told = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        if (
            callable(handler := signal.getsignal(number))
            and threading.current_thread() is threading.main_thread()
        ):

            def note(*arguments: Any, handler: Callable[..., Any] = handler) -> None:
                told.set()
                handler(*arguments)

            exits.callback(signal.signal, number, signal.signal(number, note))
    return told.is_set
