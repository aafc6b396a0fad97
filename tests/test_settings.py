import json
from pathlib import Path
from typing import Any

import pytest
import yaml

from nibble.errors import Refusal
from nibble.settings import Settings, read_yaml
from nibble.train.settings import DistillSettings, RlSettings, SftSettings


class Inner(Settings):
    rank: int = 1
    alpha: float = 2


class Outer(Settings):
    lr: float = 0.1
    steps: int = 1
    betas: tuple[float, float] = (0, 0)
    inner: Inner = Inner()
    options: dict[str, Any] | None = None


@pytest.fixture
def saved(tmp_path):
    def save(text, **how):
        (tmp_path / "mes réglages.yaml").write_text(text, **how)
        return tmp_path / "mes réglages.yaml"

    return save


def test_later_layers_win_and_leave_the_rest(saved):
    file = saved("lr: 1\nsteps: 2\ninner: {rank: 3, alpha: 4}")
    found = Outer.load(file, ["inner.rank = 5", "steps=6"], steps=7, lr=None)
    assert found == Outer(lr=1, steps=7, inner=Inner(rank=5, alpha=4))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_from_windows_reads_the_same(saved, encoding):
    file = saved("\n# é\nlr: 1e-5\n\nsteps: 1e3\n", encoding=encoding, newline="\r\n")
    assert Outer.load(file) == Outer(lr=0.00001, steps=1000)


def test_values_mean_what_they_look_like(saved):
    found = read_yaml(saved("1: [1e-5, 010, 1_000, 1:30, 1-1, 2025-01-02, '1e3', off, null, -.5]"))
    assert found == {"1": [0.00001, 10, 1000, "1:30", "1-1", "2025-01-02", "1e3", False, None, -0.5]}


def test_a_merged_key_may_be_overridden(saved):
    assert read_yaml(saved("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}"))["b"] == {"x": 3, "y": 2}


def test_the_laptop_rig_reads_as_pyyaml_reads_it():
    file = Path(__file__).parents[1] / "workflow/rigs/laptop.yaml"
    assert read_yaml(file) == yaml.safe_load(file.read_bytes())


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stpes: 1", "did you mean 'steps'"),
        ("inner: {Rank: 1}", "inner: unknown setting 'Rank'; did you mean 'rank'"),
        ("lr: 1\nsteps: 2\nlr: 3", "line 3: .*'lr' was already given on line 1"),
        ("inner:\n\trank: 1", "line 2: .*a tab"),
        ("lr: 0,001", "lr: .*not '0,001'"),
        ("lr: .nan", "lr: "),
        ("lr: yes", "lr: needs a number"),
        ("betas: [0, true]", "betas: needs a number"),
        ("[]", "must hold settings"),
        ("lr: !!python/name:os.getcwd", "tag"),
        ("options: &a {b: *a}", "inside what it names"),
        pytest.param(BOMB, "limit of 20,000 values", id="aliases"),
        pytest.param(CHAIN, "limit of 64 levels", id="deep aliases"),
        pytest.param("a: " + "[" * 64 + "]" * 64, "limit of 64 levels", id="deep"),
        pytest.param("a: " + "[" * 1000, "limit of 64 levels", id="deeper than Python's stack"),
        pytest.param(MERGES, "limit of 20,000 values", id="merges"),
        pytest.param("#\n" * 125_001, "limit of 250,000 characters", id="long"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, text, cause):
    with pytest.raises(Refusal, match=cause):
        Outer.load(saved(text))


@pytest.mark.parametrize("override", ["lr", "=1", "inner..rank=1", "lr=[", "a." * 100 + "a=1"])
def test_a_bad_override_is_refused(override):
    with pytest.raises(Refusal, match="--set"):
        Outer.load(overrides=[override])


def test_an_emoji_that_json_escaped_is_one_character_and_half_of_one_is_refused():
    assert Outer.load(None, [f"options.text={json.dumps('Go 🍄')}"]).options == {"text": "Go 🍄"}
    with pytest.raises(Refusal, match="half of a character"):
        Outer.load(None, ['options.text="\\ud83c"'])


@pytest.mark.parametrize(
    ("kind", "values", "advice"),
    [
        (RlSettings, {"beta": 0.1}, "calls that 'kl_coefficient'$"),
        (SftSettings, {"beta": 0.1}, "'kl_coefficient', which does not belong here"),
        (RlSettings, {"kv_cache_dtype": "fp8"}, "did you mean 'engine.cache_dtype'"),
        (RlSettings, {"routing_replay": True}, "did you mean 'engine.replay'"),
        (SftSettings, {"lora": {"r": 8}}, "calls that 'rank'"),
        (SftSettings, {"lora.rank": 8}, r"nest it as lora: \{rank"),
    ],
)
def test_another_trainers_name_is_answered_with_ours(kind, values, advice):
    with pytest.raises(Refusal, match=advice):
        kind.parse(values)


@pytest.mark.parametrize(
    "values", [{"clip_high": 1e300}, {"importance_cap": 1e300}, {"scratch_gb": 1e300}, {"groups": 2**70}]
)
def test_a_number_that_would_overflow_or_hang_is_refused(values):
    with pytest.raises(Refusal, match=f"{next(iter(values))}: .*(less than or equal|overflows fp32)"):
        RlSettings.parse(values)


@pytest.mark.parametrize("name", ["lr", "entropy_bonus", "temperature", "clip_high", "lora.alpha"])
def test_a_number_that_overflows_fp32_is_refused_by_name(name):
    with pytest.raises(Refusal, match=rf"{name}: 1e\+39 overflows fp32"):
        RlSettings.load(None, [f"{name}=1.0e+39"])


def test_a_setting_without_its_section_is_told_where_it_belongs():
    with pytest.raises(Refusal, match=r"that is 'model\.offload'"):
        RlSettings.load(None, ["offload=true"])


@pytest.mark.parametrize(("are_sampled", "size"), [(False, 3), (True, 16)])
def test_a_step_repeats_few_rows_only_if_their_answers_are_sampled(are_sampled, size):
    assert DistillSettings().for_rows(3, are_sampled).batch_size == size
