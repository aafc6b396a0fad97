"""A teacher behind OpenAI's completions API, which gives a prompt's log-probabilities with `echo`."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from nibble.data.template import Example, Template
from nibble.errors import Refusal

KEY = "NIBBLE_TEACHER_API_KEY"
AT_ONCE, TRIES, FIRST_PAUSE = 8, 5, 1.0
TIMEOUT = httpx.Timeout(600, connect=10)
PROBE = "The 12 quick foxes, naturally, said: def f(x): return [x, 3.5]"


class _Busy(Exception):
    pass


def is_url(teacher: str) -> bool:
    return teacher.lower().startswith(("http://", "https://"))


class ServerTeacher:
    def __init__(self, url: str, name: str | None, template: Template) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY)) else {}
        with self._client() as client:
            self.name = name or self._only_model(client)
            self.digest = self.name
            """All that tells one served model from another. The server itself may move."""
            ids = template.encode(PROBE)
            text, ours = self._complete(client, ids).get("text"), template.decode(ids)
            if not isinstance(text, str) or not text:
                raise self._no_echo()
            if not text.lstrip().startswith(ours.strip()):
                raise Refusal(
                    f"the teacher {self.name} has another tokenizer, or does not echo its prompt: "
                    f"for the student's {ours!r} it gave {text!r:.80}"
                )
            self._score(client, Example(ids[:1], ids[1:]))

    def logprobs(self, examples: Sequence[Example]) -> list[float]:
        """Of the trained tokens, end to end."""
        with self._client() as client:
            pool = ThreadPoolExecutor(AT_ONCE)
            try:
                return [x for part in pool.map(lambda one: self._score(client, one), examples) for x in part]
            finally:
                pool.shutdown(cancel_futures=True)

    def _score(self, client: httpx.Client, example: Example) -> list[float]:
        ids, mask = [*example.prompt, *example.completion], example.mask or [True] * len(example.completion)
        given = self._complete(client, ids).get("logprobs")
        values = given.get("token_logprobs") if isinstance(given, dict) else None
        # The first token has none, and one token is written after the prompt, unless it is a stop.
        if not isinstance(values, list) or len(values) - len(ids) not in (0, 1) or values[0]:
            raise self._no_echo()
        found = [x for x, is_on in zip(values[len(example.prompt) :], mask, strict=False) if is_on]
        if not all(isinstance(x, int | float) and math.isfinite(x) for x in found):
            raise Refusal(f"the teacher {self.name} gave a log-probability that is no finite number")
        return found

    def _complete(self, client: httpx.Client, ids: Sequence[int]) -> dict[str, Any]:
        body = {"model": self.name, "prompt": list(ids), "echo": True, "logprobs": 1, "max_tokens": 1}
        match self._ask(client, "completions", body | {"temperature": 1}):
            case {"choices": [dict() as choice, *_]}:
                return choice
        raise self._no_echo()

    def _only_model(self, client: httpx.Client) -> str:
        match self._ask(client, "models"):
            case {"data": [{"id": str(name)}]}:
                return name
            case {"data": list(models)}:
                names = [one.get("id") for one in models if isinstance(one, dict)]
                raise Refusal(f"{self._url} serves {names!r:.300}; name the teacher with teacher_model=NAME")
        raise Refusal(f"{self._url} does not list its models; name the teacher with teacher_model=NAME")

    def _ask(self, client: httpx.Client, path: str, body: Any = None) -> Any:
        retrying = Retrying(
            retry=retry_if_exception_type((httpx.TransportError, _Busy)),
            stop=stop_after_attempt(TRIES),
            wait=wait_exponential(FIRST_PAUSE),
            reraise=True,
        )

        def send() -> httpx.Response:
            response = client.request("POST" if body else "GET", f"{self._url}/{path}", json=body)
            if response.status_code == 429 or response.is_server_error:
                raise _Busy(f"{response.status_code} {response.text!r:.200}")
            return response

        try:
            if (response := retrying(send)).is_success:
                return response.json()
            cause = f"{response.status_code} {response.text!r:.200}"
            cause += f"; put its key in {KEY}" * (response.status_code in (401, 403))
        except (httpx.HTTPError, httpx.InvalidURL, _Busy, ValueError) as error:
            cause = str(error) or type(error).__name__
        raise Refusal(f"the teacher at {self._url}/{path} failed: {cause}")

    def _client(self) -> httpx.Client:
        return httpx.Client(headers=self._headers, timeout=TIMEOUT)

    def _no_echo(self) -> Refusal:
        return Refusal(
            f"the teacher at {self._url} does not return a prompt's log-probabilities, "
            "which /v1/completions should under echo and logprobs"
        )
