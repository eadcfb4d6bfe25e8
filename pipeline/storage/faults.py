"""Which storage faults pass with time, and how each is put into words without secrets."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.errors import NotFoundError, RefusedError, ShardtokError, StorageError
from pipeline.storage.urls import redact

_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING = {*_FULL, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR}
_BAD_NAME = {errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP}
_MOUNT_AWAY = {errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
_PASSING_STATUS = {408, 409, 412, 416, 425, 429}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_MISCONFIGURED = {
    "NoCredentialsError",
    "ParamValidationError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "SSOError",
    "TokenRetrievalError",
}
_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|credential|connection_string|cookie", re.I)


def _s3_reply(error: BaseException) -> Mapping[str, Any]:
    # s3fs turns botocore's errors into OSErrors with a loose errno; the reply is on the cause.
    reply = getattr(error.__cause__ or error, "response", None)
    return reply if isinstance(reply, Mapping) else {}


def s3_status(error: BaseException) -> int | None:
    status: int | None = _s3_reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def lasting_kind(error: BaseException) -> type[StorageError] | None:
    """The error to raise at once, or None if asking again may help."""
    status = s3_status(error) or getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return NotFoundError
    if isinstance(status, int) and status >= 300:
        passing = _s3_reply(error).get("Error", {}).get("Code") in _PASSING_CODES
        if passing or status in _PASSING_STATUS or (status >= 500 and status not in (501, 507)):
            return None
        return RefusedError
    number = getattr(error, "errno", None)
    names = {kind.__name__ for kind in type(error).__mro__}
    if number in _LASTING or names & _MISCONFIGURED:
        return RefusedError
    if isinstance(error, PermissionError | TypeError | NotImplementedError):
        return RefusedError
    return StorageError if number in _BAD_NAME else None


def is_passing(error: BaseException) -> bool:
    ours = isinstance(error, ShardtokError | FileExistsError | MemoryError)
    return isinstance(error, Exception) and not ours and lasting_kind(error) is None


def is_mount_away(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _MOUNT_AWAY


def describe(error: BaseException, options: Mapping[str, Any]) -> str:
    words = str(getattr(error, "strerror", None) or error or type(error).__name__)
    if code := _s3_reply(error).get("Error", {}).get("Code"):
        words += f" ({code})"
    elif isinstance(error, FileNotFoundError):
        words = "it does not exist"
    aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    for secret in _secrets({**aws, **options}):
        words = words.replace(secret, "***")
    return redact(words).rstrip(".")


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(name):
            yield value
