"""The Hugging Face hub: `hf://` URLs and models' folders, each read at one commit."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pipeline.errors import RefusedError, ShardtokError, StorageError, UsageError
from pipeline.storage.files import Connection, Entry, RangeFile
from pipeline.storage.remote import Remote, entry_of
from pipeline.storage.retry import OUTAGE_SECONDS, Retry, describe, http_status, is_passing
from pipeline.storage.urls import below, join, redact

log = logging.getLogger(__name__)

T = TypeVar("T")

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<folder>(/\w[\w.-]*)*)(@(?P<revision>\S+))?")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TIMEOUT_SECONDS = 10


class Hub(Remote):
    """`HfFileSystem` keeps its listings for good, and asks the branch anew for each range.

    Both are right at a commit, so each operation first asks which commit the branch is at.
    """

    def list(self, folder: str, deep: bool, retry: Retry) -> Iterator[Entry]:
        def request() -> Sequence[Entry]:
            with self._at_commit(folder) as (fs, path):
                found = fs.find(path, maxdepth=None if deep else 1, detail=True)
            names = {name: below(path, name) for name in found}
            return [entry_of(join(folder, tail), found[n]) for n, tail in names.items() if tail]

        return iter(retry(request))

    def stat(self, url: str) -> Entry | None:
        with suppress(FileNotFoundError), self._at_commit(url) as (fs, path):
            return _look_up(url, fs, path)
        return None

    def open(self, url: str, offset: int) -> tuple[Connection, Entry]:
        with self._at_commit(url) as (fs, path):
            entry = _look_up(url, fs, path)
            file = fs.open(path, cache_type="none", size=entry.size)

        def read_range(start: int, end: int) -> bytes:
            file.seek(start)
            return bytes(file.read(end - start))

        return RangeFile(read_range, entry, offset), entry

    def read(self, url: str) -> bytes:
        with self._at_commit(url) as (fs, path):
            return bytes(fs.cat_file(path))

    @contextmanager
    def _at_commit(self, url: str) -> Iterator[tuple[Any, str]]:
        from huggingface_hub import HfApi

        fs, path = self.locate(url)
        try:
            place = fs.resolve_path(path)
            repo = HfApi(endpoint=fs.endpoint, token=fs.token).repo_info(
                place.repo_id,
                repo_type=place.repo_type,
                revision=place.revision,
                expand=["sha"],  # type: ignore[arg-type]  # It passes the list on.
                timeout=_TIMEOUT_SECONDS,
            )
            kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
            yield fs, f"{kind}{place.repo_id}@{repo.sha}/{place.path_in_repo}".rstrip("/")
        except ValueError as error:
            cause = describe(error, url, self.options)
            raise RefusedError(f"cannot open {redact(url)}: {cause}.") from None
        except OSError as error:
            # The client calls a private repository absent, but its files may well be there.
            if (status := http_status(error)) not in (401, 403):
                raise
            raise RefusedError(
                f"the Hugging Face hub does not offer {redact(url)} (HTTP {status}). Check the "
                "name; a private or gated repository needs HF_TOKEN on every node."
            ) from None


def _look_up(url: str, fs: Any, path: str) -> Entry:
    if (info := fs.info(path))["type"] != "file":
        raise FileNotFoundError(url)
    return entry_of(url, info)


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
        from huggingface_hub import HfFileSystem

        if limit < 0 or self._cached(file):
            with open(self.fetch(file), "rb") as stream:
                return stream.read(limit)
        url, size = f"{self.name}/{self.prefix}{file}", self.size(file)

        def request() -> bytes:
            with HfFileSystem().open(url, cache_type="none", size=size) as stream:
                return stream.read(limit)[:limit]  # A mirror may ignore the range.

        return self._ask(file, request)

    def fetch(self, file: str, revision: str | None = None) -> Path:
        from huggingface_hub import hf_hub_download

        # The client holds a file lock while it downloads.
        path, revision = self.prefix + file, revision or self.commit
        return Path(self._ask(file, lambda: hf_hub_download(self.repo, path, revision=revision)))

    def _cached(self, file: str) -> Path | None:
        return _find_in_cache(self.repo, self.prefix + file, self.commit)

    def _metadata(self, file: str) -> Any:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo, self.prefix + file, revision=self.commit)
        return self._ask(file, partial(get_hf_file_metadata, url, timeout=_TIMEOUT_SECONDS))

    def _ask(self, file: str, request: Callable[[], T]) -> T:
        url = f"hf://{self.name}/{self.prefix}{file}"
        try:
            return Retry("fetch", url, patience=OUTAGE_SECONDS).with_backoff(request)
        except Exception as error:  # The client's errors share no base, and differ by version.
            raise (StorageError if is_passing(error) else UsageError)(
                f"Cannot fetch {self.prefix}{file} of {self.name}: {describe(error, url, {})}. "
                "Check the network and the disk, or give a copy of the model as a folder or URL."
            ) from None


def open_hub_folder(model: str, places: Sequence[str], marks: Sequence[str]) -> HubFolder | None:
    """The first of `places` that holds one of `marks`. Without the hub, its cached copy."""
    match = HUB_ID.fullmatch(model)
    assert match
    repo, revision = match["repo"], match["revision"] or "main"
    prefixes = [f"{match['folder']}/{place}".lstrip("/") for place in places]
    wanted = [(prefix, mark) for prefix in prefixes for mark in marks]
    try:
        from huggingface_hub import HfApi
    except ImportError:
        raise UsageError(
            f"{model} is not a folder, and a Hugging Face id needs `pip install huggingface_hub`."
        ) from None

    ask = partial(HfApi().model_info, repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    cached = _open_cached(repo, revision, wanted)
    try:
        info = ask() if cached else Retry("find", f"hf://{model}").with_backoff(ask)
    except Exception as error:
        if not cached:
            raise _not_found(model, error) from None
        log.info("Using the cached %s, as the hub cannot be asked", cached.name)
        return cached

    paths = [sibling.rfilename for sibling in info.siblings or ()]
    for prefix, mark in wanted:
        if prefix + mark in paths:
            below = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
            files = tuple(sorted(path for path in below if "/" not in path))
            folder = HubFolder(repo, str(info.sha), prefix, files)
            # Only a download by the revision's name records its commit for later use offline.
            folder.fetch(mark, revision)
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


def _not_found(model: str, error: Exception) -> ShardtokError:
    status = http_status(error)
    if status and is_passing(error):
        return StorageError(
            f"The Hugging Face hub cannot serve {model} now (HTTP {status}). Try again later, or "
            "give the model as a folder or URL."
        )
    if status in (401, 403, 404):
        return UsageError(
            f"{model} is not a folder here, and the Hugging Face hub does not offer it (HTTP "
            f"{status}). Check the name and the revision; a private or gated model needs HF_TOKEN."
        )
    return UsageError(
        f"{model} is not a folder here or in the Hugging Face cache, and the hub gave no answer "
        f"({describe(error, model, {})}). Check the name and the network, or give the model as a "
        "folder or URL."
    )
