"""Where a model or an adapter is. This needs no torch, so a mistyped name is refused before that loads."""

import difflib
import re
from pathlib import Path

from nibble.errors import Refusal

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
UNFINISHED = ".partial"  # Ends a folder's name while it is written.
JOURNAL = "journal.jsonl"


def model_folder(model: str | Path) -> Path | None:
    """None for a name that may be the Hub's."""
    path = Path(model).expanduser()
    if path.is_dir():
        return finished_model(path, model)
    if path.exists():
        raise Refusal(f"{path} is a file: name the folder that holds the model")
    if Path(f"{path}{UNFINISHED}", JOURNAL).is_file():
        raise Refusal(
            f"{path} is unfinished, in {path}{UNFINISHED}: "
            "wait for the command that writes it, or run that again to carry on"
        )
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(model)) or Path(path.parts[0]).exists():
        raise Refusal(f"there is no folder {path}{_suggestion(path, CONFIG)}")
    return None


def finished_model(folder: Path, model: str | Path) -> Path:
    if not (folder / CONFIG).is_file():
        raise Refusal(f"{folder / CONFIG} is missing, so {model} is not a finished model folder")
    return folder


def require_model(model: str | Path) -> None:
    """A name with no owner is more often a mistyped folder than a model's, so the Hub is asked at once."""
    if not model_folder(model) and "/" not in str(model):
        download(str(model), [CONFIG])


def require_adapter(folder: Path) -> None:
    if not folder.is_dir():
        raise Refusal(f"there is no adapter folder {folder}{_suggestion(folder, ADAPTER_CONFIG)}")
    if not (folder / ADAPTER_CONFIG).exists():
        if (folder / "adapter" / ADAPTER_CONFIG).exists():
            raise Refusal(f"{folder} is a run's folder; its adapter is {folder / 'adapter'}")
        raise Refusal(f"{folder / ADAPTER_CONFIG} is missing")


def download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client passes on its HTTP library's errors, which share no base class.
        lead = f"{name} is not a folder, and could not be fetched from the Hub"
        raise Refusal(f"{lead}: {_cause(error)}{_suggestion(Path(name), CONFIG)}") from None


def _cause(error: Exception) -> str:
    """The Hub does not tell a model that is absent from one that is private."""
    for each in (error, error.__cause__):
        if (status := getattr(getattr(each, "response", None), "status_code", None)) in (401, 403, 404):
            return f"it has no such model, or wants an HF_TOKEN that may read it (status {status})"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _suggestion(folder: Path, marker: str) -> str:
    beside = [file.parent.name for file in folder.parent.glob(f"*/{marker}")]
    near = difflib.get_close_matches(folder.name, beside, 1)
    return f"; did you mean {folder.parent / near[0]}?" if near else ""
