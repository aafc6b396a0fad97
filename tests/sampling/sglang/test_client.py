from contextlib import closing

import pytest

from nibble.errors import Refusal
from nibble.sampling.sglang.client import Client, check_url
from nibble.sampling.sglang.settings import SglangSettings


@pytest.mark.parametrize(
    "url", ["vllm", "", "127.0.0.1:30000", "ftp://127.0.0.1", "http://", "http://127.0.0.1:x"]
)
def test_what_is_no_url_is_refused(url):
    with pytest.raises(Refusal, match="--sampler takes `sglang` or a URL"):
        check_url(url)


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(Refusal) as refusal:
        check_url("http://me:hunter2@127.0.0.1:30000")
    assert "hunter2" not in str(refusal.value)


def test_a_text_with_the_vocabularys_last_token_is_scored(mock):
    text = [8, mock.oracle.model.config.vocab_size - 1, 9]
    with closing(Client(mock.url, "key", SglangSettings(), None)) as client:
        scored = client.score([5], text, None)
    logprobs = mock.oracle.run([5, *text], None)[0].log_softmax(-1)
    assert scored.tokens == text
    assert scored.logprobs == pytest.approx([float(logprobs[n, token]) for n, token in enumerate(text)])
