"""All access to disks and object stores. Local paths need no fsspec, and nothing else uses it."""

from pipeline.storage.client import Storage
from pipeline.storage.disk import is_leftover
from pipeline.storage.entry import Entry
from pipeline.storage.urls import below, is_local, join, normalize, parent, protocol, redact

__all__ = [
    "Entry",
    "Storage",
    "below",
    "is_leftover",
    "is_local",
    "join",
    "normalize",
    "parent",
    "protocol",
    "redact",
]
