"""Reads that jump about, on each kind of store."""

import io
import itertools
import random

import pyarrow
import pyarrow.parquet
import pytest

from pipeline.errors import ReplacedError
from pipeline.storage import Storage

TABLE = pyarrow.table({"image": [random.Random(n).randbytes(50_000) for n in range(40)]})
TABLE = TABLE.append_column("number", [range(40)])


def parquet(table):
    file = io.BytesIO()
    pyarrow.parquet.write_table(table, file, row_group_size=10)
    return file.getvalue()


@pytest.fixture(params=["disk", "s3", "web", "web without ranges", "hub"])
def store(request, tmp_path):
    """A storage, and a function that writes the one file in it and gives its entry."""
    storage, url = Storage(patience=20), f"{tmp_path}/a.parquet"

    def write(data):
        if request.param == "hub":
            hub.commit({"data/a.parquet": data})
        elif request.param.startswith("web"):
            web.files["a.parquet"] = data
        else:
            storage.put(url, data)
        return storage.stat(url)

    if request.param == "s3":
        url = request.getfixturevalue("s3") + "/a.parquet"
    elif request.param == "hub":
        hub = request.getfixturevalue("hub")
        storage, url = Storage(hub.options, 20), "hf://datasets/org/set/data/a.parquet"
    elif request.param != "disk":
        web = request.getfixturevalue("web")
        url, web.serves_ranges = f"{web.url}/a.parquet", request.param == "web"
    return storage, write


def test_pyarrow_reads_parquet(store):
    storage, write = store
    with storage.open_seekable(write(parquet(TABLE))) as file:
        table = pyarrow.parquet.ParquetFile(file)
        assert table.read_row_group(2) == TABLE.slice(20, 10)
        assert table.read() == TABLE


def test_a_range_is_cut_to_the_file(store):
    storage, write = store
    entry = write(data := bytes(range(100)))
    for offset, count in (0, 100), (10, 5), (95, 10**12), (100, 1), (200, 1), (5, 0):
        assert storage.read_range(entry, offset, count) == data[offset : offset + count]
    assert storage.read_range(write(b""), 0, 10) == b""


def test_another_version_is_refused_through_pyarrow_too(store):
    storage, write = store
    old = write(parquet(TABLE))
    write(parquet(TABLE.slice(1)))
    with pytest.raises(ReplacedError):
        storage.read_range(old, 0, 4)
    with pytest.raises(ReplacedError):
        pyarrow.parquet.ParquetFile(storage.open_seekable(old))


def test_only_what_is_asked_for_is_fetched_and_faults_are_retried(s3, proxy):
    storage = Storage(proxy.options["input"], 20)
    entry = storage.put(f"{s3}/a.parquet", data := parquet(TABLE))
    proxy.requests.clear()
    assert storage.read_range(entry, 7, 1_500_000) == data[7:1_500_007]
    assert [request.headers["range"] for request in proxy.requests] == ["bytes=7-1500006"]

    table = pyarrow.parquet.ParquetFile(storage.open_seekable(entry))
    proxy.requests.clear()
    assert table.read_row_group(1, ["image"]) == TABLE.slice(10, 10).select(["image"])
    ((start, end),) = (each.headers["range"][6:].split("-") for each in proxy.requests)
    assert int(end) - int(start) < 550_000

    faults = itertools.chain([503, "cut", None, "reset"], itertools.repeat(None))
    proxy.rule = lambda request: next(faults)
    assert table.read() == TABLE
    assert len(proxy.faults) == 3
