"""Finding again the model and the data that an adapter was trained with."""

import os
from pathlib import Path

from nibble.checkpoint.adapter import read_adapter_config
from nibble.checkpoint.folder import CONFIG, read_json
from nibble.errors import Refusal


def base_of(adapter: Path) -> str:
    """A folder, or a Hub name."""
    name = read_adapter_config(adapter).get("base_model_name_or_path")
    if not isinstance(name, str) or not name or "\0" in name:
        raise Refusal(f"{adapter} names no base; give it as --model")
    if config := _find(Path(name, CONFIG), adapter):
        return str(config.parent)
    if name.count("/") != 1 or not name[0].isalnum():
        raise Refusal(f"{adapter} was trained on {name}, which is not there; give its base as --model")
    return name


def data_of(adapter: Path) -> Path | None:
    """The file that the run around this adapter trained on, if it is still there."""
    for run in adapter.resolve().parents[:2]:  # It is `adapter`, `best` or `adapters/step-N`.
        try:
            name = read_json(run / "run.json").get("data")
        except (Refusal, OSError):
            continue
        return _find(Path(name), adapter) if isinstance(name, str) else None
    return None


def _find(file: Path, adapter: Path) -> Path | None:
    """A run records its inputs as they were typed, most often in a folder that holds the run."""
    places = (folder / os.path.expanduser(file) for folder in (Path(), *adapter.resolve().parents))  # noqa: PTH111
    return next(filter(os.path.isfile, places), None)
