"""The server's tokens a second over HTTP, beside the engine's own on the same work."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nibble.bench.steps.workload import open_shape, seconds
from nibble.checkpoint.adapter import save_adapter
from nibble.data.template import Template
from nibble.experiment.base.tokenizer import write_tokenizer
from nibble.model.language_model import LanguageModel
from nibble.model.lora.adapters import extract_adapter
from nibble.sampling import Sampling
from nibble.sampling.engine.sampler import EmbeddedSampler
from nibble.server.running import Server
from nibble.server.settings import ServerSettings
from nibble.system.files import write_json
from nibble.system.provenance import provenance
from nibble.system.terminal import aligned

PROMPT_WORDS, REQUESTS_A_CLIENT, BYTES_AND_SPECIALS = 64, 2, 261
CASES: dict[str, dict[str, Any]] = {
    "whole": {},
    "streamed": {"stream": True},
    "streamed with log-probabilities": {"stream": True, "logprobs": True, "return_token_ids": True},
}
Chats = Sequence[list[dict[str, str]]]


def measure(name: str, clients: int, tokens: int, layers: int | None) -> dict[str, Any]:
    shape, chance = open_shape(name, layers, ()), random.Random(0)
    words = [f" w{n}" for n in range(shape.setup.architecture.vocabulary - BYTES_AND_SPECIALS)]

    def chats(count: int = REQUESTS_A_CLIENT * clients) -> Chats:
        """New ones each time, so that none is found in the cache."""
        return [
            [{"role": "user", "content": "".join(chance.choices(words, k=PROMPT_WORDS))}]
            for _ in range(count)
        ]

    with shape.model() as model, tempfile.TemporaryDirectory() as scratch:
        base, adapter = Path(scratch, "base"), Path(scratch, "adapter")
        write_tokenizer(base, ["".join(words)])
        write_json(base / "config.json", shape.config)
        save_adapter(adapter, extract_adapter(model, name))
        rates = {"engine": _engine_rate(model, Template(base, {}), chats(clients), chats(), tokens)}
        settings = ServerSettings(template_options={})
        server = Server(str(base), [f"adapter={adapter}"], settings, model=model)

        def ask() -> None:
            try:
                _server_rate(server, clients, chats(clients), tokens // 4 + 1, {})  # It captures the graphs.
                for case, more in CASES.items():
                    rates[case] = _server_rate(server, clients, chats(), tokens, more)
            finally:
                server.stop()

        with ThreadPoolExecutor(1) as pool, server.listening() as worker:
            asking = pool.submit(ask)
            worker.run()
        asking.result()
    sizes = {
        "clients": clients,
        "requests": REQUESTS_A_CLIENT * clients,
        "prompt_words": PROMPT_WORDS,
        "tokens": tokens,
    }
    return {
        **provenance(),
        "shape": shape.name,
        "layers": shape.setup.architecture.layers,
        **sizes,
        "tokens_per_second": {case: round(rate) for case, rate in rates.items()},
        "cpu_seconds": round(time.process_time()),
    }


def table(record: dict[str, Any]) -> str:
    rates = record["tokens_per_second"]
    rows = [[case, f"{rate:,}", f"{rate / rates['engine']:.1%}"] for case, rate in rates.items()]
    return aligned([["case", "tokens a second", "of the engine's"], *rows])


def _engine_rate(model: LanguageModel, template: Template, first: Chats, chats: Chats, tokens: int) -> float:
    """It is given every prompt at once, and as tokens."""
    sampler, sampling = (
        EmbeddedSampler(model),
        Sampling(tokens, frozenset(), known_tokens=template.known_tokens),
    )
    sampler.sample(list(map(template.prompt, first)), 1, sampling, 0)
    prompts = list(map(template.prompt, chats))
    return len(prompts) * tokens / seconds(lambda: sampler.sample(prompts, 1, sampling, 0))


def _server_rate(server: Server, clients: int, chats: Chats, tokens: int, more: dict[str, Any]) -> float:
    """The clients have a process of their own, as real ones do."""
    usage = {"stream_options": {"include_usage": True}}
    body = {"model": "adapter", "max_tokens": tokens, "ignore_eos": True, **usage, **more}
    work = {"url": server.url, "clients": clients, "bodies": [body | {"messages": chat} for chat in chats]}
    command = [sys.executable, "-I", str(Path(__file__).with_name("clients.py"))]
    result = json.loads(subprocess.check_output(command, input=json.dumps(work), text=True))
    assert result["tokens"] == len(chats) * tokens, result
    return float(result["tokens"] / result["seconds"])
