"""A server from its start to its end."""

import asyncio
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from starlette.requests import Request
from starlette.routing import Route

from nibble.api.generation import open_template
from nibble.checkpoint import locate
from nibble.data.template import NoTemplate, Template
from nibble.endpoint.errors import TINKER
from nibble.endpoint.guard import Guard, Limits, is_loopback, matching
from nibble.endpoint.listener import LOOPBACK, Listener
from nibble.endpoint.served import Served
from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.load import load_model
from nibble.server.desk import Desk
from nibble.server.engines import Engines
from nibble.server.names import name_adapters
from nibble.server.orders import Weights
from nibble.server.sampling_routes import Offered, SamplingRoutes
from nibble.server.settings import ServerSettings
from nibble.server.tinker.learners import Learners
from nibble.server.tinker.routes import TinkerRoutes
from nibble.server.tinker.store import Store
from nibble.server.worker import Worker
from nibble.system.progress import is_first_rank, notice
from nibble.train.template import NO_FORM

KEY_VARIABLE = "NIBBLE_API_KEY"
SWITCH_SECONDS = 2e-4
"""torch lets go of the interpreter at every call, and by default would wait 5 ms to get it back from HTTP."""


class Server:
    """Under torchrun every rank makes one and runs it, and the first listens."""

    def __init__(
        self,
        base: str,
        adapters: Sequence[str] = (),
        settings: ServerSettings | None = None,
        host: str = LOOPBACK,
        port: int = 0,
        train: Path | None = None,
        model: LanguageModel | None = None,
    ) -> None:
        """`model` is the base, if that is loaded already."""
        self._settings = settings = settings or ServerSettings()
        self._key, named = _key_for(host), name_adapters(name := settings.name or base, adapters)
        with ExitStack() as stack:
            is_first = is_first_rank()
            self._listener = stack.enter_context(closing(Listener(host, port))) if is_first else None
            store = stack.enter_context(closing(Store(train))) if train and is_first else None
            templates = {own: _template(locate(base), folder, settings) for own, folder in named.items()}
            model = model or load_model(base, None, settings.model)
            engines = Engines(model, settings, len(adapters))
            for folder in named.values():
                engines.loras(Weights(folder))
            self.longest = longest = engines.longest()
            if is_first and longest < min(settings.max_length or 2**20, model.architecture.max_positions):
                notice(f"The cache has room for {longest:,} tokens, so that is the longest request.")
            vocabulary = model.architecture.vocabulary
            self.models: Mapping[str, Offered] = {
                own: (Served(own, template, longest, vocabulary, can_chat), Weights(named[own]))
                for own, (template, can_chat) in templates.items()
            }
            self._desk = Desk(self._listener.loop, settings.max_samples) if self._listener else None
            self._worker = Worker(
                engines, templates[name][0], longest, self._desk, train and Learners(base, model, settings)
            )
            self._tinker = None
            if self._desk and store:
                tokenizer = (
                    str(Path(base).expanduser().resolve()) if Path(base).expanduser().is_dir() else base
                )
                self._tinker = TinkerRoutes(
                    self._desk, store, self.models[name][0], tokenizer, model.architecture, settings
                )
            self._open = stack.pop_all()
        self.url = self._listener.url if self._listener else None

    @contextmanager
    def listening(self) -> Iterator[Worker]:
        """Requests are answered while the worker runs."""
        settings, usual = self._settings, sys.getswitchinterval()
        with self._open as stack:
            if self._listener and self._desk:
                tinker = self._tinker
                routes = SamplingRoutes(self._desk, self.models, tinker.find_model if tinker else None).routes
                if tinker:
                    routes += tinker.routes
                    asyncio.run_coroutine_threadsafe(tinker.sweep(), self._listener.loop)
                else:
                    routes.append(Route(TINKER + "{path:path}", _refuse_training, methods=["GET", "POST"]))
                limits = Limits(int(settings.max_body_mb * 1e6), settings.max_requests)
                self._listener.start(Guard(routes, limits, matching(self._key) if self._key else None))
                stack.callback(self._desk.close)
            sys.setswitchinterval(SWITCH_SECONDS)
            stack.callback(sys.setswitchinterval, usual)
            yield self._worker

    def stop(self) -> None:
        """From any thread, or a signal's handler. The other ranks follow the first."""
        if self._desk:
            self._desk.leave()


async def _refuse_training(request: Request) -> None:
    raise Refusal("this server speaks Tinker's protocol only if it is started with --train DIR")


def _key_for(host: str) -> str:
    key = os.environ.get(KEY_VARIABLE, "")
    if (key or not is_loopback(host)) and not re.fullmatch(r"[!-~]{16,}", key):
        cause = "" if key else f"other machines could reach {host or 'every address'}, so "
        raise Refusal(
            f"{cause}{KEY_VARIABLE} must hold the server's key, of 16 or more printable characters and no "
            "space; `openssl rand -hex 24` makes one"
        )
    return key


def _template(folder: Path, adapter: Path | None, settings: ServerSettings) -> tuple[Template, bool]:
    """As `nibble.load` has it, and whether it is one for chats."""
    try:
        return open_template(folder, adapter, settings, as_in_training=True), True
    except NoTemplate:
        return Template(folder, settings.template_options, NO_FORM, settings.allow_control_tokens), False
