import pytest

from nibble.errors import Refusal
from nibble.sampling.sglang.client import check_url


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
