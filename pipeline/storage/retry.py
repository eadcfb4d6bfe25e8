"""Which faults pass with time, how long they are waited out, and their words without secrets."""

from __future__ import annotations

import errno
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pipeline.errors import NotFoundError, RefusedError, ShardtokError, StorageError
from pipeline.storage.urls import is_local, redact, split_url

log = logging.getLogger(__name__)

T = TypeVar("T")

OUTAGE_SECONDS = 300.0
"""How long a request is repeated."""
FIRST_CONTACT_SECONDS = 10.0
"""The same for a store that has never answered, which is more likely mistyped than away."""
CREDENTIALS_SECONDS = 30.0
"""The most for a node that finds no credentials, since it may have none."""

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING = {*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR}
_BAD_NAME = {errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP}
_MOUNT_AWAY = {errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
_PASSING_STATUS = {408, 409, 412, 416, 425, 429}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
# By name, because their libraries need not be installed.
_MISCONFIGURED = {
    *("ParamValidationError", "PartialCredentialsError", "ProfileNotFound"),  # botocore
    *("SSOError", "TokenRetrievalError"),
    *("HFValidationError", "OfflineModeIsEnabled"),  # huggingface_hub
    "DefaultCredentialsError",  # google-auth
    "ClientAuthenticationError",  # azure-core
}
_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|credential|connection_string|cookie", re.I)

_answered: set[str] = set()


@dataclass(frozen=True)
class Retry:
    """Makes a request about one file, with back-off, and raises only our own errors."""

    verb: str
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    patience: float | None = None
    on_activity: Callable[[float], None] | None = None

    def __call__(self, request: Callable[[], T]) -> T:
        try:
            answer = self.with_backoff(request)
        except (ShardtokError, FileExistsError, MemoryError):
            raise
        except Exception as error:
            # The cause is dropped, because its text may hold a signed URL.
            raise (lasting_kind(error) or StorageError)(self._explain(error) + ".") from None
        if self.on_activity:
            self.on_activity(0.0)
        return answer

    def with_backoff(self, request: Callable[[], T]) -> T:
        """Raises the library's last error as it is."""
        if is_local(self.url):
            try:
                return request()
            except OSError as error:
                if not _is_mount_away(error):
                    raise
        import tenacity

        place = "/".join(self.url.split("/")[:3])
        default = OUTAGE_SECONDS if place in _answered else FIRST_CONTACT_SECONDS
        seconds = default if self.patience is None else self.patience
        # One request that times out may use up all of a short default.
        least_attempts = 2 if self.patience is None else 1

        def should_stop(state: Any) -> bool:
            most = CREDENTIALS_SECONDS if lacks_credentials(state.outcome.exception()) else seconds
            is_late = state.seconds_since_start >= min(seconds, most)
            return is_late and state.attempt_number >= least_attempts

        def before_sleep(state: Any) -> None:
            if self.on_activity:
                self.on_activity(state.upcoming_sleep)
            if state.attempt_number == 5:
                log.warning("%s; still trying.", self._explain(state.outcome.exception()))

        answer = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_mount_away if is_local(self.url) else is_passing),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
            stop=should_stop,
            before_sleep=before_sleep,
            reraise=True,
        )(request)
        _answered.add(place)
        return answer

    def _explain(self, error: BaseException) -> str:
        return f"cannot {self.verb} {redact(self.url)}: {describe(error, self.url, self.options)}"


def http_status(error: BaseException) -> int | None:
    """The status of the reply behind an error. Each library keeps it in a place of its own."""
    for each in _causes(error):
        for status in (
            _s3_reply(each).get("ResponseMetadata", {}).get("HTTPStatusCode"),
            getattr(getattr(each, "response", None), "status_code", None),  # the hub, Azure
            getattr(each, "status", None),  # aiohttp
            getattr(each, "code", None) if "HttpError" in _type_names(each) else None,  # gcsfs
            403 if type(each) is OSError and str(each).startswith("Forbidden: ") else None,  # gcsfs
        ):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def lasting_kind(error: BaseException) -> type[StorageError] | None:
    """The error to raise at once, or None if asking again may help."""
    if status := http_status(error):
        passing = _s3_code(error) in _PASSING_CODES
        if passing or status in _PASSING_STATUS or (status >= 500 and status not in (501, 507)):
            return None
        return NotFoundError if status in (404, 410) else RefusedError
    if "LocalEntryNotFoundError" in _type_names(error) and error.__cause__:
        return lasting_kind(error.__cause__)  # The hub's word for any failure to reach it.
    if isinstance(error, FileNotFoundError):
        return NotFoundError
    if lacks_credentials(error):
        # botocore asks the instance for its role once, for a second, unless that is turned off.
        has_no_role = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        return RefusedError if has_no_role else None
    number = getattr(error, "errno", None)
    if number in _LASTING or _type_names(error) & _MISCONFIGURED:
        return RefusedError
    if isinstance(error, PermissionError | TypeError | NotImplementedError):
        return RefusedError
    return StorageError if number in _BAD_NAME else None


def is_passing(error: BaseException) -> bool:
    ours = isinstance(error, ShardtokError | FileExistsError | MemoryError)
    return isinstance(error, Exception) and not ours and lasting_kind(error) is None


def lacks_credentials(error: BaseException) -> bool:
    return "NoCredentialsError" in _type_names(error)


def describe(error: BaseException, url: str, options: Mapping[str, Any]) -> str:
    words = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    if code := _s3_code(error):
        words += f" ({code})"
    elif lasting_kind(error) is NotFoundError:
        words = "it does not exist"
    elif lacks_credentials(error):
        words += (
            f" on {os.uname().nodename}. Give every node AWS keys or an instance role, or set "
            "`anon: true` in storage_options for a public bucket"
        )
    aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    parts = split_url(url)
    # A library may quote a piece of the URL, such as the bucket that it took a login for.
    pieces = [parts.login, parts.login.partition("/")[0] if ":" in parts.login else "", parts.query]
    for piece in filter(None, pieces):
        words = words.replace(piece, "")
    for secret in _secrets({**aws, **options}):
        words = words.replace(secret, "***")
    return redact(words).rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _type_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _s3_reply(error: BaseException) -> Mapping[str, Any]:
    reply = getattr(error, "response", None)
    return reply if isinstance(reply, Mapping) else {}


def _s3_code(error: BaseException) -> str | None:
    # s3fs turns botocore's errors into OSErrors with a loose errno; the reply is on the cause.
    code: str | None = _s3_reply(error.__cause__ or error).get("Error", {}).get("Code")
    return code


def _is_mount_away(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _MOUNT_AWAY


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            yield value
