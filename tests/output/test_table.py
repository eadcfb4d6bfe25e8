import hashlib
import io
import json

import duckdb
import fsspec
import pandas
from PIL import Image

from pipeline.output.table import SampleRow, SampleTable
from tests.support.corpus import image_bytes, write_tar
from tests.support.tables import table_rows


def test_every_image_of_every_sample_has_a_row(job, tmp_path, out):
    left, right, small = image_bytes(1, (200, 150)), image_bytes(2), image_bytes(3, (20, 20))
    members = {"a.left.jpg": left, "a.right.jpg": right, "b.jpg": b"broken", "c.txt": b"alone"}
    members |= {"d.jpg": small, "e.jpg": left, "f.jpg": right}
    shard = write_tar(tmp_path / "in/s.tar", members)
    summary = job(input=shard, min_side=64, view=["a=square:64", "b=square:32"])
    rows = table_rows(out)
    assert [(r["shard"], r["key"], r["field"], r["status"], r["reason"]) for r in rows] == [
        ("s.tar", "a", "left.jpg", "written", None),
        ("s.tar", "a", "right.jpg", "written", None),
        ("s.tar", "b", "jpg", "skipped", "corrupt_image"),
        ("s.tar", "c", None, "skipped", "no_image"),
        ("s.tar", "d", "jpg", "filtered", "min_side"),
        ("s.tar", "e", "jpg", "written", None),
        ("s.tar", "f", "jpg", "written", None),
    ]
    first = rows[0]
    assert first["sha256"] == hashlib.sha256(left).hexdigest()
    assert (first["width"], first["height"], first["tokens"]) == (200, 150, 16 + 4)
    assert first["phash"] == rows[5]["phash"] != rows[1]["phash"]
    assert (rows[4]["width"], rows[4]["phash"], rows[4]["tokens"]) == (20, None, None)
    assert sum(row["tokens"] or 0 for row in rows) == summary.tokens


def test_the_size_is_upright(job, tmp_path, out):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (96, 64)).save(file, "JPEG", exif=exif)
    job(input=write_tar(tmp_path / "in/s.tar", {"a.jpg": file.getvalue()}))
    assert [(row["width"], row["height"]) for row in table_rows(out)] == [(64, 96)]


def test_a_receipt_keeps_a_few_examples_and_the_table_all(job, tmp_path, out):
    members = {f"{n}.jpg": image_bytes(n, (20, 20) if n else (64, 64)) for n in range(20)}
    assert (
        job(input=write_tar(tmp_path / "in/s.tar", members), min_side=64).samples["filtered"] == 19
    )
    (receipt,) = (out / "_meta/receipts").iterdir()
    assert len(json.loads(receipt.read_text())["filtered"]) == 3
    assert len(table_rows(out, "status = 'filtered'")) == 19


def test_duckdb_and_pandas_read_the_tables_as_one_on_disk_and_s3(job, out, s3):
    job()
    job(output=f"{s3}/tokens")
    assert len(pandas.read_parquet(sorted(out.glob("*.parquet")))) == 24
    with duckdb.connect() as database:
        database.register_filesystem(fsspec.filesystem("s3", skip_instance_cache=True))
        for root in (out, f"{s3}/tokens"):
            query = f"SELECT count(DISTINCT sha256) FROM '{root}/**/*.parquet'"
            assert database.sql(query).fetchall() == [(24,)]


def test_neighbours_with_one_key_stay_apart():
    first, second = SampleRow("k", "0.jpg"), SampleRow("k", "1.jpg")
    again = [row._replace(status="skipped", reason="duplicate_key") for row in (first, second)]
    table = SampleTable([[first, second], again, again], {"keep": {7, 2**40}})
    assert SampleTable.decode(table.encode("s.tar"), "s.tar") == table
