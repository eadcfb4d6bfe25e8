"""URLs as text. A local file's URL is its absolute path."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from pipeline.errors import UsageError

_PROTOCOL = re.compile(r"((?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*)://")
_ALIASES = {"s3a": "s3", "local": "file"}
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:@]*)(:\d*)?")
_URL_IN_TEXT = re.compile(
    r"""
    https?://[^\n?]*\?\S*=\S*(?:\ +[^\s=:]*[=&]\S*)*  # with spaces, as far as a query shows them
    | (?<![\w+.-])[a-z][\w+.-]*://\S*
    """,
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class UrlParts:
    scheme: str
    """With its `://`."""
    login: str
    """The user and the password, with their `@`."""
    place: str
    """The host or the bucket, and the path."""
    query: str
    """With its `?`. Only the web has one: elsewhere `?` is a wildcard, or part of a name."""


def split_url(url: str) -> UrlParts:
    """`urlsplit` would end the login at a slash, and half of all AWS secrets hold one."""
    if not (match := _PROTOCOL.match(url)):
        return UrlParts("", "", url, "")
    rest, kind = url[match.end() :], protocol(url).rpartition("::")[2]
    web = is_web(f"{kind}://")
    authority = re.split("[/?]" if web else "/", rest, maxsplit=1)[0]
    if "@" in authority:
        # In hf://name@main and abfs://container@account, no secret comes before the @.
        login = authority[: authority.rindex("@") + 1]
        login = login if web or ":" in login else ""
    elif not _HOST_AND_PORT.fullmatch(authority) or (kind == "s3" and ":" in authority):
        login = rest[: rest.find("@") + 1]
    else:
        login = ""
    rest = rest[len(login) :]
    place = rest.partition("?")[0] if web else rest
    return UrlParts(match[0], login, place, rest[len(place) :])


def redact(text: str) -> str:
    """Drops the user, the password and the signature from a URL, or from each URL in a message.

    Text that starts with a URL is taken for one, spaces and all.
    """
    done, rest = "", text
    while "://" in rest and (match := _URL_IN_TEXT.search(rest)):
        is_whole = not done and _PROTOCOL.match(rest)
        start, url = (0, rest) if is_whole else (match.start(), match[0].rstrip("'\").,:;?"))
        parts = split_url(url)
        # The place is searched too, as a chain such as zip://a::https://b holds another URL.
        done, rest = done + rest[:start] + parts.scheme, parts.place + rest[start + len(url) :]
    return done + rest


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
        raise UsageError(f"{redact(text)!r} is not a path or a URL.")
    if text.lstrip().lower().startswith("pipe:"):
        raise UsageError(
            "pipe: URLs are refused, because they run a shell. "
            "Give the file's own URL, such as s3://bucket/00000.tar."
        )
    if not _PROTOCOL.match(text.lstrip()):
        return os.path.abspath(os.path.expanduser(text))
    text = text.lstrip()
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text.split("://", 1)[1]))
    parts = split_url(text)
    place = parts.place if parts.query else parts.place.rstrip("/")
    return f"{protocol(text)}://{parts.login}{place}{parts.query}"


def join(folder: str, *parts: str) -> str:
    head = folder if folder.endswith("/") else folder + "/"
    return head + "/".join(parts)


def parent(url: str) -> str:
    """The folder that holds `url`. The top of a disk or a store is its own parent."""
    if is_local(url):
        return os.path.dirname(url)
    parts = split_url(url)
    folder = parts.place.rpartition("/")[0]
    return parts.scheme + (parts.login + folder if folder else "")


def basename(url: str) -> str:
    """The file's own name, which holds no secret."""
    return redact(url).rpartition("/")[2]


def below(folder: str, url: str) -> str | None:
    """The path of `url` below `folder`, or None if it lies elsewhere. It holds no secret."""
    head, url = join(redact(folder)), redact(url)
    return url[len(head) :] if url.startswith(head) and url != head else None
