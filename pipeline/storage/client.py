"""The storage operations that the rest of the code uses, with back-off and plain errors."""

from __future__ import annotations

import hashlib
import io
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, cast

from pipeline.errors import NotFoundError, ShardtokError, StorageError
from pipeline.storage import faults
from pipeline.storage.disk import Disk
from pipeline.storage.entry import Entry, Retry, Store, T
from pipeline.storage.reader import FIRST_REQUEST, LARGEST_REQUEST, ResumingReader
from pipeline.storage.remote import Remote
from pipeline.storage.s3 import S3
from pipeline.storage.urls import is_local, join, normalize, protocol, redact

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 300.0
"""How long a request is repeated."""
FIRST_CONTACT_SECONDS = 10.0
"""The same for a store that has never answered, which is more likely mistyped than away."""

_answered: set[str] = set()


@dataclass(frozen=True)
class Storage:
    options: Mapping[str, Any] | None = field(default=None, repr=False)
    patience: float | None = None
    """Seconds for which a request is repeated, in place of the defaults above."""
    on_activity: Callable[[float], None] | None = None
    """Called with 0 after each answer, and with the seconds of each back-off before it begins."""

    def list(self, folder: str, deep: bool = True) -> dict[str, Entry]:
        """The files in `folder`, and below it if `deep`, by their paths below it, in order."""
        folder = normalize(folder)
        head = len(join(folder))
        entries = self._store(folder).list(folder, deep, self._retry("list", folder))
        return dict(sorted((entry.url[head:], entry) for entry in entries))

    def stat(self, url: str) -> Entry | None:
        url = normalize(url)
        return self._retry("read", url)(partial(self._store(url).stat, url))

    def open(self, file: str | Entry) -> BinaryIO:
        """A stream of one version: the entry's, or the one that is there now."""
        if isinstance(file, str):
            return self.open_current(file)[0]
        return self._open(file.url, file)[0]

    def open_current(self, url: str) -> tuple[BinaryIO, Entry]:
        return self._open(normalize(url), None)

    def _open(self, url: str, pinned: Entry | None) -> tuple[BinaryIO, Entry]:
        raw = ResumingReader(self._store(url), url, pinned, self._retry("read", url))
        most = FIRST_REQUEST if is_local(url) else LARGEST_REQUEST
        stream = io.BufferedReader(raw, min(most, max(raw.entry.size, 1 << 16)))
        return cast(BinaryIO, stream), raw.entry

    def read(self, url: str) -> bytes:
        url = normalize(url)
        return self._retry("read", url)(partial(self._store(url).read, url))

    def sha256(self, *entries: Entry) -> str:
        """The checksum of these files, end to end."""
        digest = hashlib.sha256()
        for entry in entries:
            with self.open(entry) as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def put(
        self, url: str, data: bytes | BinaryIO, guard: Callable[[], None] = lambda: None
    ) -> Entry:
        """Writes all of the file or none. `guard` may raise just before it becomes visible."""
        url = normalize(url)
        source = io.BytesIO(data) if isinstance(data, bytes) else data
        self._store(url).put(url, source, guard, self._retry("write", url))
        if (entry := self.stat(url)) is None:
            raise NotFoundError(f"{redact(url)} vanished just after it was written.")
        return entry

    def create(self, url: str, data: bytes) -> bool:
        """Writes the file unless it exists. `data` must be unique to the caller."""
        url = normalize(url)
        try:
            self._retry("write", url)(partial(self._store(url).create, url, data))
        except FileExistsError:
            # It may be our own first try, whose reply was lost.
            try:
                return self.read(url) == data
            except NotFoundError:
                return False
        return True

    def remove(self, url: str) -> None:
        url = normalize(url)
        self._retry("remove", url)(partial(self._store(url).remove, url))

    def _store(self, url: str) -> Store:
        if is_local(url):
            return Disk()
        return (S3 if protocol(url) == "s3" else Remote)(self.options or {})

    def _retry(self, verb: str, url: str) -> Retry:
        return partial(self._request, verb, url)

    def _request(self, verb: str, url: str, request: Callable[[], T]) -> T:
        try:
            answer = self._ask(verb, url, request)
        except (ShardtokError, FileExistsError, MemoryError):
            raise
        except Exception as error:
            kind = faults.lasting_kind(error) or StorageError
            # The cause is dropped, because its text may hold a signed URL.
            raise kind(self._explain(verb, url, error) + ".") from None
        if self.on_activity:
            self.on_activity(0.0)
        return answer

    def _ask(self, verb: str, url: str, request: Callable[[], T]) -> T:
        if is_local(url):
            try:
                return request()
            except OSError as error:
                if not faults.is_mount_away(error):
                    raise
        return self._with_backoff(verb, url, request)

    def _with_backoff(self, verb: str, url: str, request: Callable[[], T]) -> T:
        import tenacity

        def before_sleep(state: tenacity.RetryCallState) -> None:
            if self.on_activity:
                self.on_activity(state.upcoming_sleep)
            if state.attempt_number == 5 and state.outcome and (error := state.outcome.exception()):
                log.warning("%s; still trying.", self._explain(verb, url, error))

        place = "/".join(url.split("/")[:3])
        default = OUTAGE_SECONDS if place in _answered else FIRST_CONTACT_SECONDS
        answer = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                faults.is_mount_away if is_local(url) else faults.is_passing
            ),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
            stop=tenacity.stop_after_delay(default if self.patience is None else self.patience)
            # One request that times out may use up all of a short patience.
            & tenacity.stop_after_attempt(2 if self.patience is None else 1),
            before_sleep=before_sleep,
            reraise=True,
        )(request)
        _answered.add(place)
        return answer

    def _explain(self, verb: str, url: str, error: BaseException) -> str:
        return f"cannot {verb} {redact(url)}: {faults.describe(error, self.options or {})}"
