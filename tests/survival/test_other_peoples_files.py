"""Every writing command, pointed at a folder of other people's files, leaves them whole."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from nibble.errors import Refusal

ROOT = Path(__file__).parents[2]
SFT = "sft --model {model} --data {data} --out out --steps 1 --set lora.rank=2"
RL = (
    "rl --model {model} --out out --steps 1 --set lora.rank=2 --set max_tokens=2 --set group_size=2 "
    "--set evaluation_samples=0 --task"
)
# True where the command can be run again into its own output.
COMMANDS = {
    SFT: True,
    f"{SFT} --fresh": True,
    f"{SFT} --states out/states": True,
    RL + " {reward}:length --data {data} --fresh": True,
    RL + " mario --fresh": True,
    "base --out out --data {data} --steps 1 --set shape.num_hidden_layers=1 --set shape.hidden_size=16": True,
    "quantize {model} out --rounding nearest": False,
    "dequantize {packed} out": False,
    "export --model {model} --adapter {adapter} --out out": False,
    "export --model {model} --adapter {adapter} --out out --merge bf16": False,
    "fetch {model} out": False,
    "report out": True,
    "record {rig} out": True,
    "demos --out out/demos.jsonl --count 1": True,
    "exercise orders sft --out out/rows.jsonl": True,
    "play {plan} --out out/verdict.json --gif out/film.gif": True,
    "mario-files --out out": True,
    "memory {model} --out out/memory.json": True,
    "bench attention --tokens 16 --out out/attention.json": True,
}
CONTENTS = {
    ".json": [{"step": 1, "mine": True}, {"peft_type": "LORA", "r": 8, "init_lora_weights": True}, [1]],
    ".jsonl": [{"step": 1, "loss": 2}, {"messages": [{"role": "assistant", "content": "Mine."}]}],
}
NEIGHBOURS = ("README.md", "notes/todo.txt", "step-final/model.bin", ".adapter.old/a", "sampler/own.py")


@pytest.fixture(scope="module")
def inputs(glm, packed_glm, nibble, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "a.csv").write_text("prompt,completion\na,yes\n")
    (folder / "reward.py").write_text(
        "def length(completions, **_):\n    return list(map(len, completions))\n"
    )
    (folder / "plan.json").write_text(json.dumps({"level": "1-1", "inputs": [[["right"], 3]]}))
    nibble(
        *SFT.replace("--out out", f"--out {folder}/rig/sft").format(model=glm, data=folder / "a.csv").split()
    )
    named = {
        "data": "a.csv",
        "reward": "reward.py",
        "plan": "plan.json",
        "rig": "rig",
        "adapter": "rig/sft/adapter",
    }
    return {"model": glm, "packed": packed_glm} | {key: folder / name for key, name in named.items()}


def plant(paths, draw):
    """Files that look as other programs write them."""
    planted = {}
    for path in paths:
        content = b"someone else's " + draw.randbytes(8)
        if path.suffix in CONTENTS:
            content = json.dumps(draw.choice(CONTENTS[path.suffix]), separators=(",", ":")).encode() + b"\n"
        elif path.suffix == ".safetensors":
            content = save({"mine": torch.ones(1)})
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                planted[path] = content
                file.write(content)
    return planted


def files_here():
    return sorted(path for path in Path().rglob("*") if path.is_file())


def case(command):
    words = command.split()
    is_slow = not {"mario", "mario-files", "play", "demos", "report", "bench"}.isdisjoint(words)
    return pytest.param(command, id=f"{words[0]} {words[-1]}", marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("command", list(map(case, COMMANDS)))
def test_other_peoples_files_stay_whole(command, inputs, nibble, tmp_path, monkeypatch):
    if any(word in command for word in ("mario", "play", "demos")):
        pytest.importorskip("nes_py")
    arguments, draw = command.format(**inputs).split(), random.Random(command)

    def enter(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        if command == "report out":
            shutil.copytree(inputs["rig"], "out")

    def check(planted):
        assert planted
        assert {path: path.read_bytes() for path in planted if path.exists()} == planted

    enter("clean")
    given = files_here()
    nibble(*arguments)
    written = [path for path in files_here() if path not in given]
    folders = sorted({parent for path in written for parent in path.parents})
    beside = [folder / name for folder in folders for name in NEIGHBOURS]

    for neighbours in ([path for path in beside if path.name == "README.md"], beside):
        planted = plant(neighbours, draw)
        with contextlib.nullcontext() if COMMANDS[command] else pytest.raises(Refusal):
            nibble(*arguments)
        check(planted)
        assert all(path.exists() for path in written)

    partial = [Path("out.partial", name) for name in ("journal.jsonl", "config.json")]
    for trial in range(6):
        enter(str(trial))
        chosen = draw.sample(written, draw.randint(1, min(len(written), 1 + trial)))
        planted = plant([*chosen, *draw.sample(beside, trial % 3)] if trial else partial, draw)
        with contextlib.suppress(Refusal):
            nibble(*arguments)
        check(planted)
