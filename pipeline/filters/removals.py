"""The lists that `shardtok remove` leaves in an output, and that every later run applies.

Each field has one file of sorted digests, so no listed value is stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

import numpy as np

from pipeline.errors import UsageError
from pipeline.filters.candidate import TABLE_NAMES, Candidate
from pipeline.filters.lists import entry_digest
from pipeline.output.layout import META, Output
from pipeline.output.table import valid_text
from pipeline.output.writer import OutputWriter

REMOVED: str = META + "removed/"
SAMPLE = "__sample__"
"""In place of a field: a sample's key with its images' hashes, which outlast its shard's name."""
_SUFFIX = ".digests"
_DIGEST = np.dtype("S16")


@dataclass(frozen=True)
class Removals:
    digests: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By field."""

    @classmethod
    def of(cls, by: str, entries: Iterable[str]) -> Removals:
        digests = np.unique(np.fromiter(map(entry_digest, entries), _DIGEST))
        return cls({by: digests} if len(digests) else {})

    @classmethod
    def read(cls, output: Output) -> Removals:
        digests = {}
        for name, entry in output.storage.list(output.path(REMOVED)).items():
            if name.endswith(_SUFFIX):
                data = output.storage.read(entry.url)
                if not data or len(data) % _DIGEST.itemsize:
                    raise UsageError(
                        f"{output}/{REMOVED}{name} is damaged, so removed samples could come "
                        "back. Restore it, or delete it and run `shardtok remove` again."
                    )
                digests[unquote(name.removesuffix(_SUFFIX))] = np.frombuffer(data, _DIGEST)
        return cls(digests)

    def store(self, writer: OutputWriter) -> None:
        for by, digests in self.digests.items():
            url = writer.output.path(REMOVED + quote(by, safe="") + _SUFFIX)
            writer.output.storage.put(url, digests.tobytes(), writer.guard)

    def __len__(self) -> int:
        return sum(map(len, self.digests.values()))

    def __or__(self, other: Removals) -> Removals:
        shared = self.digests.keys() & other.digests.keys()
        merged = {by: np.union1d(self.digests[by], other.digests[by]) for by in shared}
        return Removals({**self.digests, **other.digests, **merged})

    @property
    def needs_fields(self) -> bool:
        """Whether a sample table is too little to tell what they name."""
        return bool(self.digests.keys() - TABLE_NAMES - {SAMPLE})

    def __contains__(self, sample: Candidate) -> bool:
        return any(True for by in self.digests for _ in self.places(by, names_of(sample, by)))

    def places(self, by: str, names: Iterable[str]) -> Iterator[int]:
        """Where these names stand in the list of one field."""
        digests = self.digests[by]
        for digest in map(entry_digest, names):
            place = int(digests.searchsorted(digest))
            if digests[place : place + 1].tobytes() == digest:
                yield place


def names_of(sample: Candidate, by: str) -> list[str]:
    if by != SAMPLE:
        return sample.names(by)
    hashes = sample.texts("sha256")
    return ["\n".join([valid_text(sample.key), *sorted(set(hashes))])] if hashes else []
