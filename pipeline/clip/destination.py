"""Where a converted model goes: a new folder on any storage, or a repository of the hub."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import StorageError, UsageError
from pipeline.storage import Storage, join, normalize, redact


def require_empty(to: str | os.PathLike[str]) -> str:
    """Files of another model might be read in place of the new ones."""
    url = normalize(to)
    if Storage().stat(url) or Storage().list(url, deep=False):
        raise UsageError(f"{redact(url)} is not an empty folder. Choose another, or remove it.")
    return url


@contextmanager
def new_folder(to: str | os.PathLike[str], *, last: str) -> Iterator[Path]:
    """Yields a local folder to fill. `last` is put last, so that half a model never loads."""
    url = require_empty(to)
    with tempfile.TemporaryDirectory(prefix="shardtok-") as scratch:
        yield Path(scratch)
        files = (path for path in Path(scratch).iterdir() if path.is_file())
        for path in sorted(files, key=lambda path: path.name == last):
            with open(path, "rb") as file:
                Storage().put(join(url, path.name), file)


def upload(save: Callable[[str], None], repository: str, private: bool) -> str:
    """Commits what `save` writes into a folder, and returns the commit's URL."""
    from huggingface_hub import HfApi

    hub = HfApi()
    with _explained(repository):
        repository = hub.create_repo(repository, private=private or None, exist_ok=True).repo_id
        # A repository that exists keeps its visibility, whatever is asked.
        exposed = private and not hub.model_info(repository).private
    if exposed:
        raise UsageError(
            f"{repository} exists and is public, so nothing was uploaded. "
            "Make it private, or choose another name."
        )
    with tempfile.TemporaryDirectory(prefix="shardtok-") as folder:
        save(folder)
        with _explained(repository):
            commit = hub.upload_folder(
                repo_id=repository, folder_path=folder, commit_message="Add an OpenVINO export"
            )
    return commit.commit_url


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client's errors share no base.
        cause = redact(" ".join(str(error).split())).rstrip(".")
        raise StorageError(
            f"cannot upload to {repository}: {cause}. Uploads need a token that may write: "
            "set HF_TOKEN, or run `hf auth login`."
        ) from error
