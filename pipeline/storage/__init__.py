"""All access to disks and object stores. Local paths need no fsspec, and nothing else uses it."""

from pipeline.storage.client import Storage
from pipeline.storage.disk import BROKEN_LINK, is_leftover
from pipeline.storage.files import Entry
from pipeline.storage.retry import OUTAGE_SECONDS
from pipeline.storage.urls import (
    basename,
    below,
    is_local,
    is_web,
    join,
    normalize,
    parent,
    protocol,
    redact,
)

__all__ = [
    "BROKEN_LINK",
    "OUTAGE_SECONDS",
    "Entry",
    "Storage",
    "basename",
    "below",
    "is_leftover",
    "is_local",
    "is_web",
    "join",
    "normalize",
    "parent",
    "protocol",
    "redact",
]
