"""Where things lie in an output, and `dataset.json`, which says what the output is."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import NotFoundError, StorageError, UsageError
from pipeline.output.records import from_mapping
from pipeline.shards.discover import OUTPUT_MARK, SHARD_SUFFIX
from pipeline.storage import Storage, join, normalize, redact

FORMAT = 1
META = "_meta/"
DATASET = OUTPUT_MARK
INDEX, SIZES, CARD = "index.json", "sizes.json", "README.md"


@dataclass(frozen=True)
class Kind:
    """A kind of output, by the files that it has for a shard."""

    pattern: str
    """Matches a file's path. Its group is the shard's name without `.tar`."""
    command: str

    def owner(self, path: str) -> str | None:
        match = None if path.startswith(META) else re.fullmatch(self.pattern, path, re.DOTALL)
        return match[1] + ".tar" if match else None

    @property
    def is_tar(self) -> bool:
        return self.owner("a.tar") is not None


KINDS = {
    "tokens": Kind(r"(.*)\.tar", "run"),
    "packed": Kind(r"(.*)\.tar", "pack"),
    "llada-pt": Kind(r"(.*)/[^/]*\.pt", "export"),
    "megatron": Kind(r"(.*)\.(?:bin|idx)", "export"),
}


@dataclass(frozen=True)
class Dataset:
    format: int
    kind: str
    input_root: str
    recipe: Mapping[str, Any]
    fingerprint: str
    """Of the recipe as first stored. It is never computed again, as receipts are named by it."""
    codebook_size: int | None = None
    models: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each model of the recipe: its `name`, and the `version` that had this `digest`."""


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

    def find_dataset(self) -> Dataset | None:
        try:
            values = json.loads(self.storage.read(self.path(DATASET)))
            if values["format"] > FORMAT:
                raise UsageError(
                    f"{self} has format {values['format']}, and this release of shardtok knows "
                    f"formats up to {FORMAT}. Upgrade shardtok."
                )
            dataset = from_mapping(Dataset, values)
        except NotFoundError:
            return None
        except StorageError as error:
            raise UsageError(f"bad output: {error}") from None
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError):
            raise UsageError(
                f"{self}/{DATASET} is damaged. Restore it from a copy, or choose another output."
            ) from None
        if dataset.kind not in KINDS:
            raise UsageError(f"{self} is of the kind {dataset.kind!r}. Upgrade shardtok.")
        return dataset

    def dataset(self) -> Dataset:
        if (dataset := self.find_dataset()) is None:
            raise UsageError(f"{self} is not an output of shardtok: it has no {DATASET}.")
        return dataset

    def refuse_other_files(self, kind: str) -> None:
        """For a folder without `dataset.json`: nothing in it may be ours to overwrite."""
        try:
            paths = self.storage.list(self.url)
        except StorageError as error:
            raise UsageError(f"bad output: {error}") from None
        # Another first run may have begun meanwhile. Its lease will settle that.
        if DATASET in paths:
            return
        for path in paths:
            if SHARD_SUFFIX.search(path) or path in (INDEX, SIZES, CARD) or KINDS[kind].owner(path):
                raise UsageError(
                    f"{self} already holds {path}, and is not an output of shardtok. "
                    "Choose an empty or a new folder."
                )

    def put_if_changed(self, relative: str, data: bytes, guard: Callable[[], None]) -> None:
        try:
            if self.storage.read(self.path(relative)) == data:
                return
        except NotFoundError:
            pass
        self.storage.put(self.path(relative), data, guard)
