"""A damaged shard fails with its cause. It never just has fewer samples."""

import bz2
import gzip
import io
import lzma
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import ShardError, StorageError
from pipeline.shards.compression import zstd
from pipeline.shards.sample import Sample
from tests.support.corpus import read_samples, tar_bytes

KEYS = ["a", "b" * 120, "c", "d"]  # the long one has pax headers
SAMPLES = [
    Sample(key, {"jpg": random.Random(key).randbytes(700), "txt": key.encode()}) for key in KEYS
]
TAR = tar_bytes({f"{s.key}.{name}": data for s in SAMPLES for name, data in s.fields.items()})
END_MARKER = -(-len(TAR.rstrip(b"\0")) // 512) * 512
CHECKED = {zstd.CompressionParameter.checksum_flag: True}
COMPRESSED = {
    "gzip": gzip.compress(TAR, mtime=0),
    "bzip2": bz2.compress(TAR),
    "xz": lzma.compress(TAR),
    "zstd": zstd.compress(TAR, options=CHECKED),
}


def attempt(data, **options):
    """The samples that were yielded, the reason if the shard failed, and any cuts reported."""
    samples, cuts = [], []
    try:
        samples.extend(read_samples(io.BytesIO(data), on_cut=cuts.append, **options))
    except ShardError as error:
        return samples, error.reason, cuts
    return samples, None, cuts


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty_shard"),
        (gzip.compress(b"", mtime=0), "empty_shard"),
        (bytes(10240), "empty_shard"),
        (tar_bytes({"README": b"no samples"}), "empty_shard"),
        (b"PK\3\4" + bytes(600), "not_a_tar"),
        (b"<!DOCTYPE html><title>503</title>", "not_a_tar"),
        (b"<?xml version='1.0'?><Error>" + b" " * 9000, "not_a_tar"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not_a_tar"),
        (random.Random(0).randbytes(5000), "not_a_tar"),
        (gzip.compress(b"id,caption\n" * 99, mtime=0), "not_a_tar"),
        (TAR + TAR, "corrupt_shard"),
        (COMPRESSED["gzip"] * 2, "corrupt_shard"),
        (COMPRESSED["gzip"][:-8] + bytes(4) + COMPRESSED["gzip"][-4:], "corrupt_shard"),
        (TAR[:2560] + b"junk" * 128 + TAR[2560:], "corrupt_shard"),
        (TAR[:2560] + bytes(4608) + TAR[7168:], "corrupt_shard"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
@pytest.mark.parametrize("allow_truncated", [False, True])
def test_damage_that_is_no_cut_fails_the_shard_with_its_reason(data, reason, allow_truncated):
    assert attempt(data, allow_truncated=allow_truncated)[1] == reason


def test_a_cut_anywhere_fails_the_shard():
    for cut in [*range(1, END_MARKER + 512, 23), *range(512, END_MARKER + 1, 512)]:
        # The first 108 bytes are only a name, and could be any text.
        assert attempt(TAR[:cut])[1] == ("truncated_shard" if cut >= 108 else "not_a_tar")


def test_an_allowed_cut_keeps_the_samples_that_are_known_to_be_whole():
    """Another key has followed them, or the tar ends after the fields of the sample before."""
    with tarfile.open(fileobj=io.BytesIO(TAR)) as tar:
        ends = [member.offset_data + 512 for member in tar if member.name.endswith(".txt")]
    followed_at = [TAR.index(sample.fields["jpg"]) for sample in SAMPLES[1:]]
    for cut in range(128, END_MARKER + 512, 128):
        whole = sum(cut >= place for place in followed_at) + (cut in ends[1:])
        samples, reason, cuts = attempt(TAR[:cut], allow_truncated=True)
        assert samples == SAMPLES[:whole]
        assert (reason, len(cuts)) == ((None, 1) if whole else ("truncated_shard", 0))


@pytest.mark.parametrize("kind", COMPRESSED)
def test_a_cut_anywhere_in_compressed_data_fails_the_shard(kind):
    data = COMPRESSED[kind]
    for cut in [*range(10, len(data), 97), *range(len(data) - 12, len(data))]:
        assert attempt(data[:cut])[1] == "truncated_shard"
        samples, reason, cuts = attempt(data[:cut], allow_truncated=True)
        assert samples == SAMPLES[: len(samples)]
        assert bool(cuts) == bool(samples) == (reason is None)


def test_a_cut_in_the_checksum_alone_loses_no_sample_if_allowed():
    samples, reason, cuts = attempt(COMPRESSED["gzip"][:-3], allow_truncated=True)
    assert (samples, reason, len(cuts)) == (SAMPLES, None, 1)


def test_a_download_that_was_allocated_but_not_filled_is_truncated():
    data = TAR[: TAR.index(SAMPLES[2].fields["jpg"]) + 100] + bytes(5_000_000)
    assert attempt(data)[1] == "truncated_shard"
    assert attempt(data, allow_truncated=True)[:2] == (SAMPLES[:2], None)


@settings(max_examples=400)
@given(st.sampled_from(sorted(COMPRESSED)), st.integers(0, 5000), st.integers(1, 255))
def test_a_changed_byte_of_compressed_data_fails_the_shard_or_changes_nothing(kind, place, bits):
    data = bytearray(COMPRESSED[kind])
    data[place % len(data)] ^= bits
    samples, reason, _ = attempt(bytes(data))
    assert reason or samples == SAMPLES


@settings(max_examples=600)
@given(st.integers(0, END_MARKER), st.integers(0, 511), st.binary(max_size=600))
def test_damage_to_a_plain_tar_fails_the_shard_or_loses_no_member(start, length, junk):
    """A plain tar has no checksum over its data, so bytes may change, but nothing may vanish."""
    samples, reason, _ = attempt(TAR[:start] + junk + TAR[start + length :])
    assert reason or sum(len(sample.fields) for sample in samples) == 8


@pytest.mark.parametrize("error", [StorageError("away"), MemoryError(), ConnectionResetError()])
@pytest.mark.parametrize("data", [TAR, *COMPRESSED.values()], ids=["plain", *COMPRESSED])
def test_a_fault_of_the_stream_is_not_blamed_on_the_shard(data, error):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 1000:
                raise error
            return super().read(min(size, 500))

    with pytest.raises(type(error)) as caught:
        list(read_samples(Failing(data), allow_truncated=True))
    assert caught.value is error
