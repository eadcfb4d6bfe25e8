"""The sample table: a Parquet file beside each shard, with a row for each image of its input."""

from __future__ import annotations

import base64
import hashlib
import io
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.errors import NotFoundError, ShardError
from pipeline.output.layout import Output, table_path
from pipeline.output.receipt import Receipt
from pipeline.output.state import OutputState

_MATCHED = "shardtok.matched."


class SampleRow(NamedTuple):
    """What was not computed is None. A sample without an image has one row, with no `field`."""

    key: str
    field: str | None = None
    status: str = "written"
    """Or skipped, filtered or removed."""
    reason: str | None = None
    sha256: str | None = None
    phash: int | None = None
    width: int | None = None
    height: int | None = None
    tokens: int | None = None
    clip_score: float | None = None
    detail: str | None = None
    """Why a sample was skipped, in words."""
    caption_sha256: str | None = None
    """Of the caption that `clip_score` is for."""
    page: int | None = None
    """Of a TIFF, where pages are numbered."""

    @property
    def is_dropped(self) -> bool:
        """An unreadable image of a sample that was written without it."""
        return self.status == "written" and self.reason is not None


_NUMBER_TYPES = {
    "phash": "uint64",
    "width": "int32",
    "height": "int32",
    "tokens": "int32",
    "page": "int32",
    "clip_score": "float64",
}


@dataclass(frozen=True)
class SampleTable:
    samples: Sequence[Sequence[SampleRow]]
    """The rows of each sample, in the input's order."""
    matched: Mapping[str, Set[int]] = field(default_factory=dict)
    """For `keep`, `omit` and `join`: the numbers of the entries that some sample here matched."""

    @property
    def written(self) -> list[Sequence[SampleRow]]:
        """In the order of the shard's tar."""
        return [rows for rows in self.samples if rows[0].status == "written"]

    @property
    def has_hashes(self) -> bool:
        """False for one that `select` made from a shard without a table."""
        rows = (row for rows in self.written for row in rows if row.field and not row.is_dropped)
        return all(row.sha256 for row in rows)

    def encode(self, shard: str) -> bytes:
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = [row for sample in self.samples for row in sample]
        columns = {"shard": pa.array([valid_text(shard)] * len(rows), "string")}
        for place, name in enumerate(SampleRow._fields):
            values = [row[place] for row in rows]
            if name not in _NUMBER_TYPES:
                values = [value and valid_text(str(value)) for value in values]
            columns[name] = pa.array(values, _NUMBER_TYPES.get(name, "string"))
        notes = {_MATCHED + name: _pack(found) for name, found in sorted(self.matched.items())}
        file = io.BytesIO()
        pq.write_table(pa.table(columns, metadata=notes), file, compression="zstd")
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes, shard: str) -> SampleTable:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            table = pq.ParquetFile(pa.BufferReader(data)).read(SampleRow._fields, use_threads=False)
            rows = map(SampleRow, *(table[name].to_pylist() for name in SampleRow._fields))
            notes = {key.decode(): value for key, value in (table.schema.metadata or {}).items()}
            return cls(
                _by_sample(rows),
                {k.removeprefix(_MATCHED): _unpack(v) for k, v in notes.items() if _MATCHED in k},
            )
        except (pa.ArrowException, OSError, KeyError, ValueError, zlib.error):
            raise ShardError("bad_table", f"the sample table of {shard} cannot be read") from None


def read_table(output: Output, shard: str, sha256: str | None) -> SampleTable | None:
    """`sha256` is the receipt's. None if the shard has no table, or not the one it committed."""
    try:
        data = output.read(table_path(shard)) if sha256 else None
    except NotFoundError:
        return None
    is_sound = data is not None and hashlib.sha256(data).hexdigest() == sha256
    return SampleTable.decode(data, shard) if data and is_sound else None


def read_rows(state: OutputState, shard: str) -> list[SampleRow]:
    """Of a finished shard. Without a table there are only its receipt's left-out samples."""
    if not (receipt := state.receipt(shard)):
        return []
    if table := read_table(state.output, shard, receipt.table_sha256):
        return [row for rows in table.samples for row in rows]
    return listed_rows(receipt)


def listed_rows(receipt: Receipt) -> list[SampleRow]:
    return [
        SampleRow(
            listed["key"],
            listed.get("field"),
            status,
            listed["reason"],
            clip_score=listed.get("score"),
            detail=listed.get("detail"),
        )
        for status in ("skipped", "filtered")
        for listed in getattr(receipt, status)
    ]


def best_score(rows: Iterable[SampleRow]) -> float | None:
    """A sample's CLIP score. Of several images the best one counts."""
    return max((row.clip_score for row in rows if row.clip_score is not None), default=None)


def valid_text(name: str) -> str:
    """A tar's names may be any bytes, and Parquet's text must be UTF-8."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def _by_sample(rows: Iterable[SampleRow]) -> list[list[SampleRow]]:
    """Neighbours may share a key. Then one is skipped for it, or they repeat a field."""
    samples: list[list[SampleRow]] = []
    for row in rows:
        last = samples[-1] if samples else ()
        is_alike = last and (last[0].key, last[0].status) == (row.key, row.status)
        if is_alike and row.field and all(each.field not in (None, row.field) for each in last):
            samples[-1].append(row)
        else:
            samples.append([row])
    return samples


def _pack(numbers: Set[int]) -> bytes:
    steps = np.diff(np.array(sorted(numbers), "<i8"), prepend=0)
    return base64.b64encode(zlib.compress(steps.tobytes()))


def _unpack(data: bytes) -> set[int]:
    return set(np.frombuffer(zlib.decompress(base64.b64decode(data)), "<i8").cumsum().tolist())
