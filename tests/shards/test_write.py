import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import ShardError
from pipeline.shards.fields import npy_bytes
from pipeline.shards.write import ShardWriter, shard_bytes
from tests.support.corpus import read_samples, tar_bytes

letters = st.characters(exclude_characters="./\0", exclude_categories=["Cs"]) | st.just("\udce9")
stems = st.text(letters, min_size=1, max_size=60).filter(lambda stem: not stem.startswith("__"))
keys = st.builds(str.__add__, st.sampled_from(["", "./", "v1.2/", "deep/" * 40]), stems)
fields = st.dictionaries(
    st.sampled_from(["jpg", "txt", "left.tokens.npy", "_private", "größe"]),
    st.binary(max_size=20) | st.sampled_from([b"x" * 512, bytes(1025)]),
    min_size=1,
)
samples = st.lists(
    st.tuples(keys, fields), min_size=1, max_size=5, unique_by=lambda s: s[0].removeprefix("./")
)


def written(samples):
    file = io.BytesIO()
    with ShardWriter(file) as writer:
        for key, fields in samples:
            writer.add(key, fields)
    return file.getvalue()


@pytest.fixture(scope="module")
def webdataset_reader():
    return pytest.importorskip("webdataset.tariterators")


@given(samples)
def test_our_reader_and_webdatasets_both_give_back_what_was_written(webdataset_reader, samples):
    data = written(samples)
    assert [(each.key, each.fields) for each in read_samples(io.BytesIO(data))] == samples
    members = webdataset_reader.tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])
    assert [
        (each["__key__"], {name: each[name] for name in each if not name.startswith("__")})
        for each in webdataset_reader.group_by_keys(members)
    ] == samples


@given(samples)
def test_the_bytes_are_those_of_a_pax_tar_without_times_or_owners(samples):
    members = [(f"{key}.{name}", data) for key, fields in samples for name, data in fields.items()]
    if all(name.isascii() for name, _ in members):
        assert written(samples) == tar_bytes(members)


def test_a_name_that_is_not_ascii_is_in_the_plain_header_too():
    data = written([("猫", {"txt": b"cat"})])
    assert data[:1024] == tar_bytes({"猫.txt": b"cat"})[:1024]
    assert data[1024:1124].rstrip(b"\0") == "猫.txt".encode()


@given(st.lists(st.integers(0, 12_000), max_size=8))
def test_a_shards_size_is_known_before_it_is_written(sizes):
    data = written((str(key), {"jpg": bytes(size)}) for key, size in enumerate(sizes))
    assert len(data) == shard_bytes(sizes)


def test_a_shard_whose_writing_failed_does_not_look_whole():
    file = io.BytesIO()
    with pytest.raises(KeyboardInterrupt), ShardWriter(file) as writer:
        writer.add("a", {"txt": b"one"})
        raise KeyboardInterrupt
    with pytest.raises(ShardError, match="truncated_shard"):
        list(read_samples(io.BytesIO(file.getvalue())))


def test_equal_arrays_have_equal_npy_bytes():
    ids = np.arange(12, dtype="<u2").reshape(3, 4)
    assert npy_bytes(np.asfortranarray(ids)) == npy_bytes(ids)
    loaded = np.load(io.BytesIO(npy_bytes(ids)))
    assert (loaded.dtype, loaded.tolist()) == (ids.dtype, ids.tolist())
