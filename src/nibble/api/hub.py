"""`push_to_hub`: a run's last adapter on the Hugging Face Hub, as PEFT loads it, with a model card."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nibble.errors import Refusal
from nibble.system.progress import activity, notice
from nibble.train.run.job import Job
from nibble.train.settings import TrainSettings


def open_repository(settings: TrainSettings) -> str:
    """Before the run, so that a wrong name or token does not show hours later. Returns its whole name."""
    from huggingface_hub import HfApi, get_token

    assert settings.push_to_hub
    if not get_token():
        raise Refusal("push_to_hub needs a token that may write: set HF_TOKEN, or run `hf auth login`")
    with _refusing(f"push_to_hub cannot open {settings.push_to_hub}"):
        return (
            HfApi()
            .create_repo(settings.push_to_hub, private=settings.hub_private_repo, exist_ok=True)
            .repo_id
        )


def push(job: Job, kind: str, repository: str) -> None:
    from huggingface_hub import HfApi

    from nibble.checkpoint.export import export_adapter
    from nibble.checkpoint.model_card import CARD

    failed = (
        f"the adapter is in {job.out / 'adapter'}, and the same command tries again, but the upload failed"
    )
    with activity("uploading"), tempfile.TemporaryDirectory(prefix=".upload-", dir=job.out) as place:
        folder = Path(place, repository.rpartition("/")[2]).resolve()
        export_adapter(job.model, job.out / "adapter", folder)
        card = (folder / CARD).read_text(encoding="utf-8").replace(repr(str(folder)), repr(repository))
        (folder / CARD).write_text(f"{card}\nIt was trained with `nibble {kind}`.\n", encoding="utf-8")
        with _refusing(failed):
            HfApi().upload_folder(repo_id=repository, folder_path=folder, commit_message=f"nibble {kind}")
    notice(f"Uploaded the adapter to {repository}.")


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client raises those of whichever HTTP library it has.
        raise Refusal(f"{what}: {' '.join(str(error).split()):.400}") from None
