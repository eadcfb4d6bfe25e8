"""One folder of a Hugging Face repository, pinned to a commit and fetched file by file."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.storage.urls import redact

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<folder>(/\w[\w.-]*)*)(@(?P<revision>\S+))?")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class HubFolder:
    repo: str
    commit: str
    prefix: str
    files: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.repo}@{self.commit}"

    def version(self, files: Sequence[str]) -> str:
        return f"{self.commit}/{self.prefix}"  # One commit may hold several models.

    def size(self, file: str) -> int:
        cached = self._cached(file)
        return cached.stat().st_size if cached else self._metadata(file).size

    def sha256(self, file: str) -> str:
        # A large file's ETag is its sha256, and the cache names the file after it.
        cached = self._cached(file)
        etag = cached.readlink().name if cached and cached.is_symlink() else None
        etag = etag if cached else self._metadata(file).etag
        if etag and _SHA256.fullmatch(etag):
            return etag
        with open(self.fetch(file), "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def read(self, file: str, limit: int = -1) -> bytes:
        if limit >= 0 and not self._cached(file):
            return self._read_start(file, limit)
        with open(self.fetch(file), "rb") as stream:
            return stream.read(limit)

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explained(file):  # The client holds a file lock while it downloads.
            return Path(hf_hub_download(self.repo, self.prefix + file, revision=self.commit))

    def _cached(self, file: str) -> Path | None:
        return _find_in_cache(self.repo, self.prefix + file, self.commit)

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, self.prefix + file, revision=self.commit)

    def _metadata(self, file: str) -> Any:
        from huggingface_hub import get_hf_file_metadata

        with self._explained(file):
            return get_hf_file_metadata(self._url(file), timeout=_TIMEOUT_SECONDS)

    def _read_start(self, file: str, limit: int) -> bytes:
        from huggingface_hub import utils

        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{limit - 1}"}
        data = bytearray()
        # Streamed, because a mirror may ignore the range and send gigabytes.
        with (
            self._explained(file),
            utils.get_session().stream(
                "GET", self._url(file), headers=headers, timeout=_TIMEOUT_SECONDS
            ) as response,
        ):
            response.raise_for_status()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= limit:
                    break
        return bytes(data[:limit])

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client's errors share no base, and differ by version.
            raise UsageError(
                f"Cannot fetch {self.prefix}{file} of {self.name}: {_cause(error)}. "
                "Check the network and the disk, or give a copy of the model as a folder or URL."
            ) from error


def open_hub_folder(model: str, places: Sequence[str], marks: Sequence[str]) -> HubFolder | None:
    """The first of `places` that holds one of `marks`. Without the hub, its cached copy."""
    match = HUB_ID.fullmatch(model)
    assert match
    repo, revision = match["repo"], match["revision"] or "main"
    prefixes = [f"{match['folder']}/{place}".lstrip("/") for place in places]
    wanted = [(prefix, mark) for prefix in prefixes for mark in marks]
    try:
        from huggingface_hub import HfApi, hf_hub_download
    except ImportError:
        raise UsageError(
            f"{model} is not a folder, and a Hugging Face id needs `pip install huggingface_hub`."
        ) from None

    try:
        info = HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        if folder := _open_cached(repo, revision, wanted):
            log.info("Using the cached %s, as the hub cannot be asked", folder.name)
            return folder
        raise _not_found(model, error) from error

    paths = [sibling.rfilename for sibling in info.siblings or ()]
    for prefix, mark in wanted:
        if prefix + mark in paths:
            below = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
            files = tuple(sorted(path for path in below if "/" not in path))
            folder = HubFolder(repo, str(info.sha), prefix, files)
            # Only a download by the revision's name records its commit for later use offline.
            with folder._explained(mark):
                hf_hub_download(repo, prefix + mark, revision=revision)
            return folder
    return None


def _open_cached(repo: str, revision: str, wanted: Sequence[tuple[str, str]]) -> HubFolder | None:
    for prefix, mark in wanted:
        if found := _find_in_cache(repo, prefix + mark, revision):
            commit = found.parents[prefix.count("/")].name
            files = sorted(path.name for path in found.parent.iterdir() if path.is_file())
            return HubFolder(repo, commit, prefix, tuple(files))
    return None


def _find_in_cache(repo: str, path: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, path, revision=revision)
    except ValueError:  # Not a name that the hub allows.
        return None
    return Path(found) if isinstance(found, str) else None


def _not_found(model: str, error: Exception) -> UsageError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return UsageError(
            f"{model} is not a folder here, and the Hugging Face hub does not offer it (HTTP "
            f"{status}). Check the name and the revision; a private or gated model needs HF_TOKEN."
        )
    return UsageError(
        f"{model} is not a folder here or in the Hugging Face cache, and the hub gave no answer "
        f"({_cause(error)}). Check the name and the network, or give the model as a folder or URL."
    )


def _cause(error: Exception) -> str:
    return redact(str(error).strip().partition("\n")[0].rstrip(".")) or type(error).__name__
