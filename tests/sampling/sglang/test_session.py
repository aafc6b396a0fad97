import pytest

from nibble.errors import Refusal
from nibble.train.rl.sampling import check_sampler
from nibble.train.run.job import Job
from nibble.train.settings import RlSettings


@pytest.mark.parametrize(
    ("sampler", "python", "message"),
    [
        ("vllm", None, "takes `sglang` or a URL"),
        ("http://127.0.0.1:30000", None, "NIBBLE_SGLANG_KEY must hold"),
        ("sglang", "/no/python", "is not a program"),
        ("sglang", "/bin/sh", "kv_b_proj"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_early(
    packed_glm, tmp_path, monkeypatch, sampler, python, message
):
    monkeypatch.delenv("NIBBLE_SGLANG_KEY", raising=False)
    settings = RlSettings.parse({"sglang": {"python": python}})
    with pytest.raises(Refusal, match=message):
        check_sampler(Job(str(packed_glm), tmp_path, sampler=sampler), settings)
