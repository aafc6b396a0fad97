import subprocess
import sys

import pytest

RUN = "import sys; sys.modules['torch'] = None; from nibble.cli import main; main()"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sft --model m --data missing.jsonl --out o", "missing.jsonl"),
        ("rl --model m --task mario --out o --set lrr=1", "unknown setting 'lrr'; did you mean 'lr'?"),
        ("rl --model m --task mario --out o --config missing.yaml", "missing.yaml"),
        ("rl --model m --task luigi --out o", "mario or FILE.py:NAME"),
        (
            "base --out o --set shape.hidden_size=100",
            "hidden_size is 100, and NVFP4 needs widths that 16 divides",
        ),
        ("play missing.json", "missing.json"),
    ],
)
def test_a_refusal_is_one_line_with_status_2_before_torch_is_imported(tmp_path, arguments, cause):
    command = [sys.executable, "-c", RUN, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, cause in line, list(tmp_path.iterdir())) == (2, True, [])
