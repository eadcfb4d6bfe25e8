import hashlib
import io

import pyarrow
import pyarrow.parquet
from hypothesis import given
from hypothesis import strategies as st

from pipeline.shards.checksum import ChecksumStream

DATA = bytes(range(200))


@given(st.lists(st.tuples(st.none() | st.integers(0, 220), st.integers(0, 90))))
def test_the_checksum_is_the_files_however_it_was_read(steps):
    stream = ChecksumStream(io.BytesIO(DATA))
    for offset, size in steps:
        start = stream.tell() if offset is None else stream.seek(offset)
        assert stream.read(size) == DATA[start : start + size]
    assert stream.sha256() == hashlib.sha256(DATA).hexdigest()


def test_a_file_that_is_read_in_order_after_its_footer_is_fetched_once():
    sizes = []
    stream = ChecksumStream(io.BytesIO(DATA), lambda size, _: sizes.append(size))
    stream.seek(-8, io.SEEK_END)
    stream.read()
    stream.seek(0)
    stream.read(150)
    stream.sha256()
    assert sum(sizes) == len(DATA) + 8


def test_pyarrow_reads_parquet_through_it():
    table, file = pyarrow.table({"a": [1, 2, 3]}), io.BytesIO()
    pyarrow.parquet.write_table(table, file, row_group_size=1)
    stream = ChecksumStream(io.BytesIO(file.getvalue()))
    assert pyarrow.parquet.ParquetFile(stream).read() == table
    assert stream.sha256() == hashlib.sha256(file.getvalue()).hexdigest()
