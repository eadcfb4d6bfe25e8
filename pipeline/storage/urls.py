"""URLs as text. A local file's URL is its absolute path."""

from __future__ import annotations

import os
import re

from pipeline.errors import UsageError

_PROTOCOL = re.compile(r"((?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*)://")
_USER = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_ALIASES = {"s3a": "s3", "local": "file"}


def protocol(url: str) -> str:
    match = _PROTOCOL.match(url)
    name = match[1].lower() if match else "file"
    return _ALIASES.get(name, name)


def is_local(url: str) -> bool:
    return protocol(url) == "file"


def is_web(url: str) -> bool:
    return protocol(url) in ("http", "https")


def normalize(url: str | os.PathLike[str]) -> str:
    """One spelling for each place: an absolute path, or a URL without a trailing slash."""
    text = os.fspath(url)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{text!r} is not a path or a URL.")
    if text.lstrip().lower().startswith("pipe:"):
        raise UsageError(
            "pipe: URLs are refused, because they run a shell. "
            "Give the file's own URL, such as s3://bucket/00000.tar."
        )
    if not _PROTOCOL.match(text):
        return os.path.abspath(os.path.expanduser(text))
    rest = text.split("://", 1)[1]
    if is_local(text):
        return os.path.abspath(os.path.expanduser(rest))
    return f"{protocol(text)}://{rest.rstrip('/')}"


def join(folder: str, *parts: str) -> str:
    head = folder if folder.endswith("/") else folder + "/"
    return head + "/".join(parts)


def parent(url: str) -> str:
    """The folder that holds `url`. The top of a disk or a store is its own parent."""
    if is_local(url):
        return os.path.dirname(url)
    scheme, rest = url.split("://", 1)
    return f"{scheme}://{rest.rpartition('/')[0]}"


def below(folder: str, url: str) -> str | None:
    """The path of `url` below `folder`, or None if it lies elsewhere."""
    head = join(folder)
    return url[len(head) :] if url.startswith(head) and url != head else None


def redact(text: str) -> str:
    """Drops the user, password and signature from each URL in `text`."""
    return _QUERY.sub(r"\1", _USER.sub("", text)) if "://" in text else text
