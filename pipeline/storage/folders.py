"""The folder that holds a model's files, wherever it lies: on disk, behind a URL or on the hub."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import StorageError, UsageError
from pipeline.storage.cache import cached_file, download
from pipeline.storage.client import Storage
from pipeline.storage.files import Entry
from pipeline.storage.hub import HUB_ID, open_hub_folder
from pipeline.storage.urls import is_local, is_web, join, normalize, redact

log = logging.getLogger(__name__)


class Folder(Protocol):
    """Picklable, and pinned to the files as they were when it was opened."""

    @property
    def name(self) -> str:
        """For people: it holds no secret."""

    @property
    def files(self) -> Sequence[str]: ...

    def version(self, files: Sequence[str]) -> str:
        """Changes when one of `files` does, and reads none of them."""

    def size(self, file: str) -> int: ...

    def sha256(self, file: str) -> str: ...

    def read(self, file: str, limit: int = -1) -> bytes:
        """The whole file, or its first `limit` bytes."""

    def fetch(self, file: str) -> Path:
        """The file on this machine's disk. Of several processes, only one downloads it."""


def open_folder(
    model: str | os.PathLike[str],
    marks: Sequence[str],
    *,
    subfolder: str | Sequence[str] = (),
    usual_files: Sequence[str] = (),
) -> Folder:
    """`model` is a path, an fsspec URL, or a hub id: `org/name[/folder][@revision]`.

    The result is a `subfolder`, or else itself: the first that holds one of the files `marks`.
    A web server need not list its folders, so there only `marks` and `usual_files` are found.
    """
    model = os.fspath(model)
    below = [f"{name}/" for name in ([subfolder] if isinstance(subfolder, str) else subfolder)]
    places = [*below, ""]
    found: Folder | None
    if HUB_ID.fullmatch(model) and not os.path.exists(model):
        found = open_hub_folder(model, places, marks)
    else:
        model = normalize(model)
        found = _open_stored_folder(model, places, marks, usual_files)
    if found is None:
        where = f"in it or in its {' or '.join(below)}" if below else "in it"
        raise UsageError(
            f"There is no model at {redact(model)}: no {marks[0]} is {where}. "
            "Give a model's folder or URL, or a Hugging Face id such as org/name."
        )
    return found


def read_json(folder: Folder, file: str) -> dict[str, Any]:
    if file not in folder.files:
        raise UsageError(f"The model {folder.name} has no {file}. Copy the whole checkpoint.")
    try:
        content = json.loads(folder.read(file))
    except StorageError as error:
        raise UsageError(f"Cannot read {file} of {folder.name}: {error}") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{file} of {folder.name} is not JSON ({error}). Copy it again.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{file} of {folder.name} is not a JSON object. Copy it again.")
    return content


def _open_stored_folder(
    url: str, places: Sequence[str], marks: Sequence[str], usual_files: Sequence[str]
) -> StoredFolder | None:
    storage = Storage()

    def present(folder: str, files: Sequence[str]) -> dict[str, Entry]:
        return {file: entry for file in files if (entry := storage.stat(join(folder, file)))}

    try:
        for folder in (join(url, place) for place in places):
            # Asked before listing, because a mistyped model may be a bucket of millions of objects.
            if not (marked := present(folder, marks)):
                continue
            if is_web(url):
                return StoredFolder(redact(url), marked | present(folder, usual_files))
            return StoredFolder(redact(url), storage.list(folder, deep=False))
    except StorageError as error:
        raise UsageError(f"Cannot open the model: {error}") from None
    return None


@dataclass(frozen=True)
class StoredFolder:
    """A folder on disk or at an fsspec URL."""

    name: str
    entries: dict[str, Entry]

    @property
    def files(self) -> Sequence[str]:
        return sorted(self.entries)

    def version(self, files: Sequence[str]) -> str:
        entries = [self.entries[file] for file in files if file in self.entries]
        listing = [(redact(entry.url), entry.size, entry.version) for entry in entries]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]

    def size(self, file: str) -> int:
        return self.entries[file].size

    def sha256(self, file: str) -> str:
        return Storage().sha256(self.entries[file])

    def read(self, file: str, limit: int = -1) -> bytes:
        with Storage().open(self.entries[file]) as stream:
            return stream.read(limit)

    def fetch(self, file: str) -> Path:
        url = self.entries[file].url
        if not is_local(url):
            return self._download(file)
        if not os.path.isfile(url):
            raise UsageError(
                f"The node {os.uname().nodename} cannot see {url}. Put the model on a disk that "
                "every node mounts at that path, on S3, or on the Hugging Face hub."
            )
        return Path(url)

    def _download(self, file: str) -> Path:
        def fetch(path: Path) -> None:
            log.info("Downloading %s of %s to %s", file, self.name, path.parent)
            download(Storage(), self.entries[file], path)

        return cached_file(f"models/{self.version([file])}/{file}", fetch)
