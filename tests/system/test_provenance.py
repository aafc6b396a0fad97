import shlex

import pytest

from nibble.system.provenance import CHECKOUT, provenance


@pytest.mark.parametrize(
    ("typed", "recorded"),
    [
        ("/opt/env/bin/nibble bench peers --trl ''", "nibble bench peers --trl ''"),
        ("/opt/env/nibble/__main__.py sft --model owner/name", "nibble sft --model owner/name"),
        ("nibble sft --out {here}/runs/a --data=/home/me/a.csv", "nibble sft --out runs/a --data=a.csv"),
        ("nibble rl --task '/home/my files/r.py:brief=0.2'", "nibble rl --task r.py:brief=0.2"),
        ("nibble rl --set 'sglang={{python: /home/me/py}}'", "nibble rl --set 'sglang={python: py}'"),
        ("nibble rl --set 'stop=[\"</a>\"]'", "nibble rl --set 'stop=[\"</a>\"]'"),
        ("nibble rl --sampler http://me:secret@node7:30000", "nibble rl --sampler URL"),
        ("{checkout}/tests/survival/kills.py 9 /tmp/k.json", "python tests/survival/kills.py 9 k.json"),
        ("{checkout}/my_own.py --token secret", None),
        ("/home/me/train.py --token secret", None),
        ("''", None),
    ],
)
def test_a_record_has_its_command_and_nothing_of_the_machine(monkeypatch, tmp_path, typed, recorded):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [w.format(here=tmp_path, checkout=CHECKOUT) for w in shlex.split(typed)])
    assert provenance()["command"] == recorded
