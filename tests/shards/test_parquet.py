"""A Parquet file's rows give the samples that a tar of them would."""

import datetime
import decimal
import io
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import ShardError
from pipeline.shards.checksum import ChecksumStream
from pipeline.shards.formats import read_samples
from pipeline.shards.parquet import file as parquet_file
from pipeline.shards.sample import InputFile, ReadOptions
from tests.support.parquet import IMAGE, captioned, cell, picture
from tests.support.pictures import run_capped

JPEG, PNG = picture(0), picture(1, "PNG")


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def read(data, stream=None, **options):
    data = data if isinstance(data, bytes) else parquet(data)
    file = InputFile("a.parquet", len(data), stream or io.BytesIO(data))
    return list(read_samples(file, ReadOptions(**options)))


def reasons(samples):
    return [sample.problem and sample.problem.reason for sample in samples]


def test_a_row_is_a_sample_numbered_across_row_groups():
    samples = read(parquet(captioned(range(5)), row_group_size=2))
    assert [sample.key for sample in samples] == [f"{row:09d}" for row in range(5)]
    assert samples[3].fields == {"jpg": picture(3), "txt": b"caption 3", "json": b'{"label": 3}'}


@pytest.mark.parametrize(
    ("columns", "fields"),
    [
        ({"blob": [PNG], "md5": [bytes(16)]}, ["png", "json"]),
        ({"blob": pa.array([PNG], pa.large_binary())}, ["png"]),
        ({"left": [cell(JPEG)], "right": [cell(PNG)]}, ["left.jpg", "right.png"]),
        ({"images": [[cell(JPEG), None, cell(PNG)]]}, ["0.jpg", "2.png"]),
        ({"a": [[JPEG, JPEG]], "b": [PNG]}, ["a.0.jpg", "a.1.jpg", "b.png"]),
        ({"images": [[]], "n": [1]}, ["json"]),
    ],
)
def test_image_columns_give_these_fields(columns, fields):
    assert list(read(columns)[0].fields) == fields


def test_other_columns_keep_their_values_in_json():
    values = {
        "day": datetime.date(2024, 2, 29),
        "at": datetime.datetime(2024, 2, 29, 1, 2, 3, 4, datetime.UTC),
        "price": decimal.Decimal("12345678901234567890.10"),
        "score": math.nan,
        "hash": b"\xff\x00",
        "big": 2**62 + 1,
        "turns": [{"user": "猫?", "assistant": None}],
    }
    (sample,) = read({"image": [cell(JPEG)], **{name: [value] for name, value in values.items()}})
    stored = json.loads(sample.fields["json"])
    assert math.isnan(stored.pop("score"))
    assert stored == {
        "day": "2024-02-29",
        "at": "2024-02-29T01:02:03.000004+00:00",
        "price": "12345678901234567890.10",
        "hash": "/wA=",
        "big": 2**62 + 1,
        "turns": [{"user": "猫?", "assistant": None}],
    }


def test_a_column_of_the_json_type_keeps_its_values():
    texts = ['{"a": [1, "猫"]}', '"\\ud83d"', "{cut short", None]
    samples = read({"image": [cell(JPEG)] * 4, "meta": pa.array(texts, pa.json_())})
    found = [json.loads(sample.fields["json"])["meta"] for sample in samples]
    assert found == [{"a": [1, "猫"]}, "\ud83d", "{cut short", None]


def test_a_document_keeps_the_places_of_its_images():
    (sample,) = read({"texts": [["a", None, "b"]], "images": [[None, cell(JPEG), None]]})
    assert json.loads(sample.fields["json"]) == {
        "texts": ["a", None, "b"],
        "images": [None, "1.jpg", None],
    }


def test_a_cell_with_only_a_url_costs_its_row_and_hides_its_signature():
    cells = [cell(None, "https://example.com/a.jpg?sig=secret"), cell(JPEG)]
    samples = read({"image": pa.array(cells, IMAGE)})
    assert reasons(samples) == ["path_only", None]
    assert "a.jpg" in samples[0].problem.detail and "secret" not in samples[0].problem.detail


def test_keys_come_from_a_column_and_every_row_is_accounted_for():
    columns = {"image": [JPEG] * 5, "id": ["a.jpg", "b", None, "b", "c" * 5000]}
    samples = read(columns, key_column="id")
    assert [sample.key for sample in samples] == ["a_jpg", "b", "000000002", "b", "000000004"]
    assert reasons(samples) == [None, None, "no_key", "duplicate_key", "too_large"]


def test_an_unclear_caption_stays_in_json_until_it_is_named():
    columns = {"image": [JPEG], "title": ["a"], "description": ["b"]}
    assert "txt" not in read(columns)[0].fields
    assert read(columns, caption_column="title")[0].fields["txt"] == b"a"


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"url": ["x"], "text": ["y"]}, {}, "url: string, text: string.*no_image_column"),
        ({"image": [JPEG]}, {"key_column": "uid"}, "no column uid.*image: binary.*--key-column"),
        ({"image": [JPEG], "n": [1]}, {"caption_column": "n"}, "int64, not text"),
    ],
)
def test_a_file_without_the_needed_column_fails_with_its_columns(columns, options, message):
    with pytest.raises(ShardError, match=message):
        read(columns, **options)


def test_a_file_without_rows_has_no_samples():
    assert read({"image": pa.array([], IMAGE)}) == []


def test_a_damaged_file_fails_and_never_just_has_fewer_rows():
    data = parquet(captioned(range(4)), row_group_size=2, write_page_checksum=True)
    for cut in range(4, len(data), 997):
        with pytest.raises(ShardError, match="truncated_shard"):
            read(data[:cut])
    for at in np.random.default_rng(0).integers(4, len(data) - 8, 60):
        try:
            assert len(read(data[:at] + bytes(8) + data[at + 8 :])) == 4
        except ShardError as error:
            assert error.reason in ("corrupt_shard", "truncated_shard")
    with pytest.raises(ShardError, match="git lfs pull"):
        read(b"version https://git-lfs.github.com/spec/v1\n")


def test_a_row_group_over_the_limit_is_refused_before_any_row(monkeypatch):
    monkeypatch.setattr(parquet_file, "MAX_ROW_GROUP_BYTES", 10_000)
    with pytest.raises(ShardError, match=r"row_group_size.*row_group_too_large"):
        read(captioned(range(9)), max_member_bytes=1000)


def test_a_file_is_fetched_once_for_its_rows_and_its_checksum():
    data, sizes = parquet(captioned(range(40)), row_group_size=8, write_statistics=False), []
    stream = ChecksumStream(io.BytesIO(data), lambda size, seconds: sizes.append(size))
    assert len(read(data, stream)) == 40
    stream.sha256()
    assert sum(sizes) < 1.1 * len(data)
    assert max(sizes) < len(data) / 3


def test_memory_follows_the_row_group_and_not_the_file(tmp_path):
    noise = np.random.default_rng(0)
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"image": pa.binary()})) as writer:
        for _ in range(40):
            writer.write_table(pa.table({"image": [JPEG + noise.bytes(10**6) for _ in range(5)]}))
    setup = """
        import re, pipeline.shards.parquet.rows
        from pipeline.shards.formats import read_samples
        from pipeline.shards.sample import InputFile, ReadOptions
        from pipeline.storage import Storage
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        """
    # Arrow reserves a gigabyte of addresses at once, so the cap is loose and the peak is compared.
    work = """
        before = peak()
        with InputFile.open(Storage(), Storage().stat(sys.argv[1])) as file:
            print(sum(1 for _ in read_samples(file, ReadOptions())), (peak() - before) // 1000)
        """
    rows, megabytes = map(int, run_capped(setup, work, 2000, tmp_path / "a.parquet"))
    assert rows == 200
    assert megabytes < 130
