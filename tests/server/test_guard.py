"""Who may call the server, and how much."""

import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from serving import client_of, serving

from nibble.errors import Refusal

KEY = "a-key-of-some-length"
BODY = {"prompt": "yes", "max_tokens": 1}


@pytest.fixture(scope="module")
def strict(small_llama):
    limits = {"max_body_mb": 0.01, "max_samples": 4, "max_requests": 3, "max_length": 10**4}
    with serving(small_llama, settings=limits) as server, httpx.Client(base_url=server.url) as http:
        yield http


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Encoding": "gzip"}, 415),
    ],
)
def test_what_a_web_page_would_send_is_turned_away(strict, headers, status):
    answer = strict.post("/v1/completions", json=BODY, headers=headers)
    assert answer.status_code == status
    assert not any(name.startswith("access-control") for name in answer.headers)
    assert status == 200 or answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"\xff", 400, "not UTF-8"),
        (b"[" * 99 + b"]" * 99, 400, "nested deeper"),
        (b'{"prompt": "\\ud800"}', 400, "half of a character"),
        (b'{"prompt": [320]}', 400, "outside the vocabulary"),
        (b'{"prompt": ""}', 400, "the prompt is empty"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "finite"),
        (b'{"prompt": "a", "n": 5}', 400, "max_samples"),
        (b" " * 10_001, 413, "max_body_mb"),
        (iter([b" " * 6000] * 2), 413, "max_body_mb"),
    ],
    ids=range(11),
)
def test_a_bad_body_gets_an_error_in_the_protocols_form(strict, content, status, message):
    answer = strict.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]


def test_a_route_that_is_lacking_is_named(strict):
    answer = strict.post("/v1/embeddings", json={})
    assert (answer.status_code, answer.json()["error"]["message"]) == (
        404,
        "nibble does not implement POST /v1/embeddings",
    )


def test_a_full_queue_answers_429_and_then_takes_requests_again(strict):
    endless = BODY | {"n": 4, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with strict.stream("POST", "/v1/completions", json=endless) as stream:
        next(lines := stream.iter_lines())
        full = strict.post("/v1/completions", json=BODY)
        assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        address = urlsplit(str(strict.base_url))
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        with ExitStack() as sockets:

            def is_full_after_one_more():
                """One that comes beside a request for /health may itself be turned away."""
                unfinished = sockets.enter_context(socket.create_connection((address.hostname, address.port)))
                unfinished.sendall(head + b"Content-Length: 9\r\n\r\n{")
                return "max_requests" in strict.get("/health").text

            assert any(is_full_after_one_more() for _ in range(100))
        del lines
    assert any(strict.post("/v1/completions", json=BODY).status_code == 200 for _ in range(100))


def test_a_key_is_needed_beyond_loopback_and_is_checked_wherever_it_is_set(small_llama, nibble, monkeypatch):
    monkeypatch.delenv("NIBBLE_API_KEY", raising=False)
    with pytest.raises(Refusal, match=r"could reach 0\.0\.0\.0, so NIBBLE_API_KEY must hold"):
        nibble("serve", "--model", "never-read", "--host", "0.0.0.0", "--engine", "embedded")
    monkeypatch.setenv("NIBBLE_API_KEY", KEY)
    with serving(small_llama) as server:
        assert client_of(server.url, KEY).models.list().data
        with pytest.raises(openai.AuthenticationError):
            client_of(server.url, KEY[:-1]).models.list()
        assert httpx.get(f"{server.url}/health").status_code == 401
        assert httpx.get(f"{server.url}/health", headers={"X-API-Key": f"tml-{KEY}"}).status_code == 200


def test_the_command_refuses_what_it_cannot_serve(small_llama, adapters, nibble, monkeypatch):
    def refuses(message, *arguments):
        with pytest.raises(Refusal, match=message):
            nibble("serve", "--model", small_llama, "--port", 0, *arguments)

    monkeypatch.delenv("NIBBLE_SGLANG_KEY", raising=False)
    refuses("there is no adapter folder nowhere", "--adapter", "nowhere")
    refuses("two models are named 'a'", *(f"--adapter=a={adapters['wide']}",) * 2)
    refuses(
        "was made for another base", "--adapter", small_llama.parent / "start", "--adapter", adapters["twin"]
    )
    refuses("--adapter is for --engine embedded", "--engine", "sglang", "--adapter", "any")
    refuses("NIBBLE_SGLANG_KEY must hold", "--engine", "sglang")
    refuses("lora.rank is for --engine sglang", "--set", "lora.rank=8")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refuses("cannot listen on", "--port", taken.getsockname()[1])
