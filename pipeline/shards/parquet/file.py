"""A Parquet file, read one row group at a time and from front to back.

pyarrow sees only bytes that are in memory already. So a fault of the storage is never taken for
damage, and a run can hash the file in the same pass.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import ShardError
from pipeline.shards.sample import InputFile
from pipeline.wording import size

MAGIC = b"PAR1"
MAX_FOOTER_BYTES = 100_000_000
MAX_ROW_GROUP_BYTES = 2_000_000_000
MOST_BATCH_ROWS, MOST_BATCH_BYTES = 64, 1 << 30
READ_BYTES = 8 << 20
_AGAIN = "copy or make the file again"


class ParquetFile:
    def __init__(self, file: InputFile, max_member_bytes: int = 0) -> None:
        self._stream, self._size = file.stream, file.size
        self._limit = max(MAX_ROW_GROUP_BYTES, 8 * max_member_bytes)
        self._held = _HeldBytes(file.size)
        footer = self._read_footer()
        with _blaming_the_file():
            self.metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer))
            self._reader = pq.ParquetFile(
                self._held,
                metadata=self.metadata,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self.schema = self._reader.schema_arrow
        groups = range(self.metadata.num_row_groups)
        self.group_rows = [self.metadata.row_group(group).num_rows for group in groups]
        if sum(self.group_rows) != self.metadata.num_rows:
            raise _damaged("its row groups do not add up to its rows")

    def batches(self, group: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        if not self.group_rows[group]:
            return
        self._hold(*self.span(group))
        # A dictionary can repeat one large cell in every row, but no cell outgrows its row group.
        most = max(1, min(MOST_BATCH_ROWS, MOST_BATCH_BYTES // (self._unpacked_bytes(group) + 1)))
        rows = 0
        with _blaming_the_file():
            for batch in self._reader.iter_batches(most, [group], columns, use_threads=False):
                rows += batch.num_rows
                yield batch
        if rows != self.group_rows[group]:
            raise _damaged(f"a row group has {rows:,} of its {self.group_rows[group]:,} rows")

    def span(self, group: int) -> tuple[int, int]:
        """Where a row group starts and ends in the file. Refuses one that is over the limit."""
        spans = []
        for chunk in self._chunks(group):
            start = min(
                filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0
            )
            spans.append((start, start + chunk.total_compressed_size))
        start, end = min(start for start, _ in spans), max(end for _, end in spans)
        if not 0 <= start <= end <= self._size:
            raise _damaged("a row group lies outside the file")
        if (largest := max(end - start, self._unpacked_bytes(group))) > self._limit:
            raise ShardError(
                "row_group_too_large",
                f"a row group holds {size(largest)}, and the limit is {size(self._limit)}; "
                "write the file again with a smaller row_group_size",
            )
        return start, end

    def is_all_null(self, group: int, column: str) -> bool:
        """By the footer's statistics, and False without them."""
        return all(
            chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values
            for chunk in self._chunks(group)
            if f"{chunk.path_in_schema}.".startswith(f"{column}.")
        )

    def _chunks(self, group: int) -> list[pq.ColumnChunkMetaData]:
        with _blaming_the_file():
            row_group = self.metadata.row_group(group)
            return [row_group.column(index) for index in range(row_group.num_columns)]

    def _unpacked_bytes(self, group: int) -> int:
        """A run of equal values takes a few bytes in the file, and eight for each in memory."""
        chunks = self._chunks(group)
        return sum(max(0, each.total_uncompressed_size, 8 * each.num_values) for each in chunks)

    def _read_footer(self) -> bytes:
        tail = self._read_at(max(0, self._size - 8), 8)
        length = int.from_bytes(tail[:4], "little") + 8
        is_whole = tail[4:] == MAGIC and length + len(MAGIC) <= self._size
        if is_whole and length > MAX_FOOTER_BYTES:
            raise _damaged(f"its footer claims {size(length)}, over {size(MAX_FOOTER_BYTES)}")
        if not is_whole:
            raise _without_footer(self._read_at(0, 60))
        footer = self._read_at(self._size - length, length)
        self._stream.seek(0)
        return footer

    def _read_at(self, offset: int, count: int) -> bytes:
        self._stream.seek(offset)
        return self._stream.read(count)

    def _hold(self, start: int, end: int) -> None:
        if (self._held.start, len(self._held.data)) == (start, end - start):
            return
        self._held.data = memoryview(b"")
        # A short gap is read and not skipped, or the checksum would fetch all that follows again.
        if 0 <= (gap := start - self._stream.tell()) <= READ_BYTES:
            self._stream.read(gap)
        else:
            self._stream.seek(start)
        data = memoryview(bytearray(end - start))
        for at in range(0, len(data), READ_BYTES):
            count = min(READ_BYTES, len(data) - at)
            if len(part := self._stream.read(count)) < count:
                raise ShardError("truncated_shard", f"the file ends inside a row group; {_AGAIN}")
            data[at : at + count] = part
        self._held.start, self._held.data = start, data


class _HeldBytes(io.IOBase):
    """A file of which only one stretch is there. Reads of it make no copy."""

    def __init__(self, size: int) -> None:
        self.start, self.data = 0, memoryview(b"")
        self._size, self._offset = size, 0

    def read(self, count: int = -1) -> memoryview:
        if (at := self._offset - self.start) < 0:
            raise OSError("a column lies outside its row group")
        part = self.data[at : None if count < 0 else at + count]
        self._offset += len(part)
        return part

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def tell(self) -> int:
        return self._offset

    def readable(self) -> bool:
        return True


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _damaged(" ".join(str(error).split())[:200]) from None


def _damaged(cause: str) -> ShardError:
    return ShardError("corrupt_shard", f"the Parquet file is damaged ({cause}); {_AGAIN}")


def _without_footer(head: bytes) -> ShardError:
    if not head:
        return ShardError("empty_shard", f"the file is empty; {_AGAIN}")
    if head.startswith(MAGIC):
        detail = "the Parquet file is cut short, and no row can be read without its footer"
        return ShardError("truncated_shard", f"{detail}; {_AGAIN}")
    if head.startswith(b"version https://git-lfs"):
        return ShardError(
            "not_parquet", "the file is a Git LFS pointer; fetch it with git lfs pull"
        )
    return ShardError(
        "not_parquet", f"the file starts with {head!r}, so it is no Parquet; {_AGAIN}"
    )
