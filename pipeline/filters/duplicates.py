"""`--dedup`: the one rule that looks across shards. DuckDB does it, and spills to disk."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.filters.candidate import Candidate
from pipeline.filters.lists import entry_digest
from pipeline.output.attachments import Attachment
from pipeline.output.layout import Output
from pipeline.storage.cache import cached_file

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

DUCKDB_MEMORY = "700MB"
SIMILAR_BITS = 2
"""Hashes that differ in at most this many bits are similar."""
# Two such hashes agree in at least two of their four quarters, so six joins find every pair.
_HALVES = [a | b for a, b in combinations([0xFFFF << 16 * quarter for quarter in range(4)], 2)]
_BATCH = 100_000

Identity = tuple[bytes, int | None]
"""Equal for duplicates; and the perceptual hash, where close ones count too."""


def dedup_paths(what: str) -> frozenset[str]:
    return frozenset({"image": ["sha256"], "similar": ["sha256", "phash"]}.get(what, [what]))


def identity_of(sample: Candidate, what: str) -> Identity | None:
    """None for a sample without such a value, which is no duplicate of anything."""
    # Every flat colour has the perceptual hash 0.
    if what == "similar" and (hashes := sample.values("phash")) and all(hashes):
        return entry_digest(repr(hashes)), hashes[0] if len(hashes) == 1 else None
    texts = sample.texts("sha256" if what in ("image", "similar") else what)
    return (entry_digest("\n".join(texts)), None) if texts else None


@dataclass(frozen=True)
class Duplicates:
    """The samples that repeat an earlier one, as sorted numbers: the shard's, then the position."""

    attachment: Attachment
    numbers: Mapping[str, int]

    @classmethod
    def find(
        cls, shards: Sequence[str], samples: Iterable[tuple[str, int, Identity]], output: Output
    ) -> Duplicates:
        """`samples` has the shard, the position in its tar and the identity, in any order."""
        numbers = {name: number for number, name in enumerate(sorted(shards))}
        ranks = _later_copies((numbers[name] << 32 | at, *own) for name, at, own in samples)
        checksum = hashlib.sha256(ranks.data).hexdigest()

        def save(path: Path) -> None:
            with open(path, "wb") as file:
                np.save(file, ranks)

        return cls(Attachment.of(cached_file(f"lists/{checksum}", save), checksum, output), numbers)

    def positions(self, shard: str) -> list[int]:
        if shard not in self.numbers:
            return []
        ranks, first = np.load(self.attachment.fetch(), mmap_mode="r"), self.numbers[shard] << 32
        start, end = ranks.searchsorted([first, first + (1 << 32)])
        return (ranks[start:end] - first).tolist()


def _later_copies(samples: Iterator[tuple[int, bytes, int | None]]) -> np.ndarray:
    import pyarrow as pa

    schema = pa.schema({"rank": "int64", "digest": "binary", "phash": "uint64"})
    with _open_duckdb() as database:
        database.execute("SET preserve_insertion_order = false")
        database.execute("CREATE TABLE samples (rank BIGINT, digest BLOB, phash UBIGINT)")
        while batch := list(islice(samples, _BATCH)):
            database.from_arrow(
                pa.table(list(zip(*batch, strict=True)), schema=schema)
            ).insert_into("samples")
        database.execute(
            "CREATE TABLE firsts AS SELECT min(rank) AS rank, min(phash) AS phash "
            "FROM samples GROUP BY digest;"
            "CREATE TABLE copies AS SELECT rank FROM samples ANTI JOIN firsts USING (rank)"
        )
        for half in _HALVES:
            database.execute(
                "INSERT INTO copies SELECT DISTINCT later.rank "
                "FROM firsts later JOIN firsts earlier "
                f"ON later.phash & {half}::UBIGINT = earlier.phash & {half}::UBIGINT "
                "WHERE later.rank > earlier.rank "
                f"AND bit_count(xor(later.phash, earlier.phash)) <= {SIMILAR_BITS}"
            )
        found = database.sql("SELECT DISTINCT rank FROM copies ORDER BY rank").fetchnumpy()
        return np.asarray(found["rank"], "<i8")


@contextmanager
def _open_duckdb() -> Iterator[DuckDBPyConnection]:
    """It spills to TMPDIR, and downloads no extension."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="shardtok-") as folder:
        config: dict[str, Any] = {
            "memory_limit": DUCKDB_MEMORY,
            "temp_directory": folder,
            "threads": 2,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
