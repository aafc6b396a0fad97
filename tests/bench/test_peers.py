import pytest

from nibble.bench.peers import measure, table, with_nibble
from nibble.bench.peers.small_moe import SHAPE, write_small_moe
from nibble.bench.peers.workload import Workload
from nibble.errors import Refusal


@pytest.fixture
def work(tmp_path, monkeypatch):
    for key, size in {"num_hidden_layers": 1, "hidden_size": 64, "num_experts": 4, "vocab_size": 320}.items():
        monkeypatch.setitem(SHAPE, key, size)
    write_small_moe(tmp_path)
    sizes = {"groups": 2, "group_size": 3, "chats": 6, "prompt_tokens": 12, "completion_tokens": 4}
    return Workload(str(tmp_path), "cpu", "bf16", rank=8, steps=1, recompute=False, **sizes)


@pytest.mark.parametrize("job", ["grpo", "sft"])
def test_both_sides_do_the_same_work(work, job):
    from nibble.bench.peers import with_trl

    ours, theirs = getattr(with_nibble, job)(work), getattr(with_trl, job)(work, frozenset())
    assert ours["tokens_a_step"] == theirs["tokens_a_step"] == 6 * (12 + 4)
    # PEFT adapts gate and up as one matrix, at twice the rank: its B has 2 x 256 x 8 more values an expert.
    assert theirs["lora_values"] - ours["lora_values"] == 4 * 2 * 256 * 8
    if job == "sft":
        assert ours["mean_loss"] == pytest.approx(theirs["mean_loss"], abs=2e-3)


def test_the_ratios_are_against_the_best_of_trls_tries():
    def side(seconds, peak):
        counts = {"tokens_a_step": 1, "lora_values": 1, "options": []}
        return {"wall_seconds": seconds, "cpu_seconds": seconds, "peak_gb": peak, **counts}

    row = {"model": "m", "job": "grpo", "nibble": side(1, 2), "trl": [side(3, 1), side(1.5, 4)]}
    assert table({"rows": [row]}).split()[-3:] == ["1.50", "1.50", "0.50"]


def test_an_unknown_option_is_refused():
    with pytest.raises(Refusal, match="not 'turbo'"):
        measure(["small-moe"], ["sft"], ["autocast,turbo"], {})
