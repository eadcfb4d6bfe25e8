"""The folder that holds a model's files, wherever it lies: on disk, behind a URL or on the hub."""

from __future__ import annotations

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import StorageError, UsageError
from pipeline.model.config import CONFIG_FILE, PREPROCESSOR_FILE
from pipeline.model.hub import HUB_ID, open_hub_folder
from pipeline.storage import Entry, Storage, is_local, join, normalize, redact

log = logging.getLogger(__name__)

SUBFOLDER = "image_tokenizer"
WEIGHTS_FILE = "image_tokenizer.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_USUAL_FILES = (CONFIG_FILE, PREPROCESSOR_FILE, WEIGHTS_FILE, INDEX_FILE, "model.safetensors")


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


def open_folder(model: str | os.PathLike[str]) -> Folder:
    """`model` is the folder with the JSON files, or the one above it."""
    model = os.fspath(model)
    if not model:
        raise UsageError("The model's name is empty. Give a folder, a URL or a Hugging Face id.")
    if HUB_ID.fullmatch(model) and not os.path.exists(model):
        return open_hub_folder(model, SUBFOLDER)
    url = normalize(model)
    try:
        for candidate in join(url, SUBFOLDER), url:
            if entries := _list_model_files(candidate):
                return StoredFolder(redact(url), entries)
    except StorageError as error:
        raise UsageError(f"Cannot read the model {redact(url)}: {error}") from error
    raise UsageError(
        f"There is no model at {redact(url)}: neither it nor its {SUBFOLDER}/ holds {CONFIG_FILE}. "
        "Give a checkpoint's folder, or a Hugging Face id such as inclusionAI/LLaDA2.0-Uni."
    )


def read_json(folder: Folder, file: str) -> dict[str, Any]:
    if file not in folder.files:
        raise UsageError(f"The model {folder.name} has no {file}. Copy the whole checkpoint.")
    try:
        content = json.loads(folder.read(file))
    except StorageError as error:
        raise UsageError(f"Cannot read {file} of {folder.name}: {error}") from error
    except ValueError as error:
        raise UsageError(f"{file} of {folder.name} is not JSON ({error}). Copy it again.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{file} of {folder.name} is not a JSON object. Copy it again.")
    return content


def _list_model_files(url: str) -> dict[str, Entry]:
    storage = Storage()

    def present(files: Sequence[str]) -> dict[str, Entry]:
        return {file: entry for file in files if (entry := storage.stat(join(url, file)))}

    # Asked before listing, because a mistyped model may be a bucket of millions of objects.
    if not present([CONFIG_FILE, PREPROCESSOR_FILE]):
        return {}
    if url.startswith(("http://", "https://")):  # A web server need not list its folders.
        return present(_USUAL_FILES)
    return {file: entry for file, entry in storage.list(url).items() if "/" not in file}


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
        digest = hashlib.sha256()
        with Storage().open(self.entries[file]) as stream:
            while chunk := stream.read(1 << 22):
                digest.update(chunk)
        return digest.hexdigest()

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
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = cache / "shardtok" / "models" / self.version([file]) / file
        partial = path.with_suffix(".partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path.with_suffix(".lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not path.exists():
                    log.info("Downloading %s of %s to %s", file, self.name, path.parent)
                    with Storage().open(self.entries[file]) as stream, open(partial, "wb") as copy:
                        shutil.copyfileobj(stream, copy, 1 << 22)
                        copy.flush()
                        os.fsync(copy.fileno())
                    partial.rename(path)
        except OSError as error:
            raise UsageError(
                f"Cannot keep a copy of {self.name} in {path.parent}: {error}. "
                "Make room, or point XDG_CACHE_HOME at another disk."
            ) from error
        return path
