"""The files of a Hugging Face model folder: finding them, on disk or on the Hub, and checking the set."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from nibble.checkpoint.tensor_file import Stored, read_header, write_file
from nibble.errors import Refusal
from nibble.system import model_places
from nibble.system.files import atomic_path

CONFIG = model_places.CONFIG
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
REPORT = "quantization_report.json"
ORIGIN = "quantized_from.json"

# Tokenizer, chat templates, generation config and licence. Code is carried along for others, never run.
SIDE_FILES = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*"),
    "additional_chat_templates/*.jinja",
)
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")


def locate(model: str | Path, weights: bool = True) -> Path:
    """The folder of a model, downloaded if `model` is a Hub name: without `weights`, only its small files."""
    if path := model_places.model_folder(model):
        return path
    path = model_places.download(str(model), list(SIDE_FILES))
    if weights:  # Asking by name leaves behind the other formats that many repositories also hold.
        shards = sorted(set(_weight_map(path).values())) if (path / INDEX).exists() else [WEIGHTS]
        path = model_places.download(str(model), shards)
    return model_places.finished_model(path, model)


def portable_name(model: str | Path) -> str:
    """A Hub name as it is, or a folder's whole path."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else str(model)


def unpacked_origin(folder: Path) -> str | None:
    """The Hub name or the folder that `nibble quantize` made this one from."""
    origin = read_json(folder / ORIGIN).get("source") if (folder / ORIGIN).is_file() else None
    is_gone = not isinstance(origin, str) or (Path(origin).is_absolute() and not Path(origin).is_dir())
    return None if is_gone else origin


def save_weights(folder: str | Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes a model that fits in memory as one file. The folder's other files stay."""
    with atomic_path(Path(folder) / WEIGHTS) as draft:
        write_file(draft, tensors)


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise Refusal(f"{file} is missing") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{file} should hold a JSON object")
    return value


def text_config_of(config: dict[str, Any]) -> dict[str, Any]:
    """Beside a vision tower, the text model's sizes are a level down."""
    return inner if isinstance(inner := config.get("text_config"), dict) else config


def read_headers(folder: Path) -> dict[str, Stored]:
    """Every tensor of every shard, by the name it is stored under."""
    # transformers, too, prefers the single file to an index.
    listed = _weight_map(folder) if (folder / INDEX).exists() and not (folder / WEIGHTS).exists() else {}
    tensors: dict[str, Stored] = {}
    for shard in sorted(set(listed.values())) or _unlisted_shards(folder):
        for name, stored in read_header(folder / shard).items():
            if name in tensors:
                raise Refusal(f"{name} is in both {tensors[name].file} and {stored.file}")
            tensors[name] = stored
    for name, shard in listed.items():
        if name not in tensors:
            raise Refusal(f"{name} is not in {folder / shard}, where {INDEX} puts it")
    if not tensors:
        raise Refusal(f"the weight files of {folder} hold no tensors")
    return tensors


def side_files(folder: Path) -> list[Path]:
    """What a converted copy takes over unchanged."""
    found = {file for pattern in SIDE_FILES for file in folder.glob(pattern) if file.is_file()}
    rewritten = (CONFIG, MODELOPT_CONFIG, REPORT, ORIGIN)
    return sorted(f for f in found if f.name not in rewritten and not f.name.endswith(".index.json"))


def require_new(target: Path, *sources: Path) -> None:
    """Refuses an output folder that would overwrite something, or change what it is made from."""
    for source in sources:
        if target.resolve().is_relative_to(source.resolve()):
            raise Refusal(f"{target} would write into the source {source}: name a folder outside it")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refusal(f"{target} already exists: remove it, or name a new folder")
    if target.is_mount() or target.resolve() == Path.cwd():
        raise Refusal(f"{target} cannot be replaced by the finished output: name a new folder inside it")


def require_space(target: Path, nbytes: int) -> None:
    free = shutil.disk_usage(next(p for p in target.resolve().parents if p.exists())).free
    if nbytes > free:
        raise Refusal(
            f"too little disk for {target}: it needs {nbytes / 1e9:.3g} GB, {free / 1e9:.3g} are free"
        )


def _weight_map(folder: Path) -> dict[str, str]:
    listed = read_json(folder / INDEX).get("weight_map")
    if not listed or not isinstance(listed, dict) or not all(isinstance(s, str) for s in listed.values()):
        raise Refusal(f"{folder / INDEX} has no weight_map from tensor names to file names")
    for shard in set(listed.values()):
        if len(shard.encode(errors="replace")) > 255:
            raise Refusal(f"{folder / INDEX} lists {shard[:40]}..., which is too long for a file's name")
        # Judged by the name, because in the Hub's cache every file is a link that leads out of the folder.
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
            raise Refusal(f"{folder / INDEX} points outside its folder, at {shard}")
    return listed


def _unlisted_shards(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    for file in sorted(folder.glob("*.safetensors")):
        if match := re.fullmatch(r"(.*)-(\d{1,6})-of-(\d{1,6})\.safetensors", file.name):
            stem, number, count = match.groups()
            return [f"{stem}-{n + 1:0{len(number)}}-of-{count}.safetensors" for n in range(int(count))]
    if pickles := [file for pattern in PICKLES for file in sorted(folder.glob(pattern))]:
        raise Refusal(f"{pickles[0]} is a pickle, which can run code when loaded: convert it to safetensors")
    raise Refusal(f"{folder} has neither {WEIGHTS} nor {INDEX}; nibble reads no other format, and no pickle")
