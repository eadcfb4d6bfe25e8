"""An output's place, and the names of the files in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.shards.discover import OUTPUT_MARK
from pipeline.storage import Storage, join, normalize, protocol, redact

META = "_meta/"
MANIFEST = OUTPUT_MARK
MANIFEST_COPY = META + "dataset.copy.json"
DAMAGED = META + "damaged/"
INDEX, SIZES, CARD = INDEXES = "index.json", "sizes.json", "README.md"


def table_path(shard: str) -> str:
    return shard.removesuffix(".tar") + ".parquet"


def damaged_path(path: str) -> str:
    # Only a finished shard's name may end in .tar, and only its table's in .parquet.
    return f"{DAMAGED}{path}.damaged"


@dataclass(frozen=True)
class Output:
    url: str
    storage: Storage

    @classmethod
    def at(cls, url: str, storage_options: Mapping[str, Any] | None = None) -> Output:
        return cls(normalize(url), Storage(storage_options))

    def __str__(self) -> str:
        return redact(self.url)

    def path(self, relative: str) -> str:
        return join(self.url, relative)

    def read(self, relative: str) -> bytes:
        return self.storage.read(self.path(relative))

    def beside(self, url: str) -> Output:
        """Another place. It gets this one's storage options, if it is in the same kind of store."""
        return Output.at(url, self.storage.options if protocol(url) == protocol(self.url) else None)

    def with_patience(self, seconds: float) -> Output:
        """The same place, with a failing request repeated for only this long."""
        return replace(self, storage=replace(self.storage, patience=seconds))
