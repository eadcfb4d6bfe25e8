"""The whole job, and the tools around it, on Parquet files."""

import io
import json

import pyarrow as pa
import pytest
from PIL import Image

from pipeline.errors import UsageError
from tests.support.commands import shardtok_here
from tests.support.corpus import read_tar, shard_bytes, write_tar
from tests.support.hub import stand_in_hub
from tests.support.parquet import (
    IMAGE,
    captioned,
    cell,
    make_parquet_corpus,
    picture,
    write_parquet,
)
from tests.support.s3 import upload
from tests.support.training import pair_captions


@pytest.fixture
def tables(tmp_path):
    return make_parquet_corpus(tmp_path / "tables")


def test_a_file_from_datasets_gives_the_bytes_of_the_same_images_in_a_tar(tmp_path, tiny_model):
    datasets = pytest.importorskip("datasets")
    images = [picture(0), picture(1, "PNG")]
    features = datasets.Features({"image": datasets.Image(), "text": datasets.Value("string")})
    columns = {"image": [cell(each) for each in images], "text": ["a", "猫"]}
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.parquet")
    names = ["000000000.jpg", "000000000.txt", "000000001.png", "000000001.txt"]
    write_tar(
        tmp_path / "a.tar", zip(names, [images[0], b"a", images[1], "猫".encode()], strict=True)
    )
    for kind in ("parquet", "tar"):
        places = "--input", tmp_path / f"a.{kind}", "--output", tmp_path / kind
        done = shardtok_here("run", *places, "--model", tiny_model, "--executor", "inline")
        assert done.returncode == 0, done.stderr
    assert shard_bytes(tmp_path / "parquet") == shard_bytes(tmp_path / "tar") != {}


def test_disk_s3_and_the_hub_give_the_same_shards_and_resume(job, clean, tables, s3, tmp_path):
    expected = clean(input=tables)
    assert list(expected) == ["data/train-00000.tar", "data/train-00001.tar"]
    with stand_in_hub(tmp_path / "home") as hub:
        hub.publish("team/photos", tables)
        on_hub = {"input": {"endpoint": hub.endpoint, "token": False}}
        for name, options in {
            "s3": {"input": upload(tables, f"{s3}/tables")},
            "hub": {"input": "hf://datasets/team/photos", "storage_options": on_hub},
        }.items():
            assert job(output=tmp_path / name, **options).shards["processed"] == 2
            assert shard_bytes(tmp_path / name) == expected
            assert job(output=tmp_path / name, **options).shards["processed"] == 0


def test_an_output_remembers_its_format(job, tables, corpus, out):
    assert job(input=tables).samples["written"] == 12
    write_tar(tables / "stray.tar", {"a.jpg": picture(0)})
    write_parquet(tables / "data/train-00002.parquet", captioned([1]))
    assert job(input=tables).shards["processed"] == 1
    assert not (out / "stray.tar").exists()
    with pytest.raises(UsageError, match="--input-format parquet"):
        job(input=tables, input_format="tar")
    with pytest.raises(UsageError, match="was made from parquet files"):
        job(input=tables / "stray.tar")


def test_a_first_run_that_finished_nothing_fixes_no_format(job, corpus):
    urls = write_parquet(corpus / "00000.parquet", {"url": ["https://example.com/a.jpg"]})
    assert job(input=urls).failed[0]["reason"] == "no_image_column"
    assert job().samples["written"] == 24


def test_tables_beside_tars_are_read_only_when_asked_for(job, corpus, tmp_path):
    table = write_parquet(corpus / "00000.parquet", captioned([1]))
    assert job().samples["written"] == 24
    assert job(output=tmp_path / "asked", input_format="parquet").samples["written"] == 1
    with pytest.raises(UsageError, match="differ in format"):
        job(output=tmp_path / "mixed", input=[table, corpus / "00001.tar"])
    with pytest.raises(UsageError, match="are for Parquet"):
        job(output=tmp_path / "keyed", key_column="id")


def test_images_and_drop_name_columns(job, tmp_path, out):
    columns = {"left": [picture(0)], "right": [picture(1)], "exif": ["x"], "n": [1]}
    job(input=write_parquet(tmp_path / "in/a.parquet", columns), images="left", drop="exif")
    members = read_tar(out / "a.tar")
    assert [name[10:] for name in members] == [
        "left.tokens.npy",
        "left.tokens.json",
        "right.jpg",
        "json",
    ]
    assert json.loads(members["000000000.json"]) == {"n": 1}


def test_plan_report_and_verify_read_the_rows_as_the_run_did(tiny_model, tmp_path, out):
    pages = io.BytesIO()
    first, second = (Image.open(io.BytesIO(picture(seed))) for seed in (4, 5))
    first.save(pages, "TIFF", save_all=True, append_images=[second])
    lists = [
        [cell(picture(0)), cell(b"broken"), cell(None, "a.jpg"), cell(picture(1))],
        [cell(pages.getvalue())],
        [],
    ]
    columns = {"images": pa.array(lists, pa.list_(IMAGE)), "id": ["a", "b", "c"]}
    write_parquet(tmp_path / "in/a.parquet", columns, row_group_size=2)
    options = ["--input", tmp_path / "in", "--output", out, "--model", tiny_model, "--json"]
    options += ["--key-column", "id", "--keep-text-only", "--bad-image", "drop", "--pages", "all"]
    estimate = shardtok_here("plan", *options).json["estimate"]
    summary = shardtok_here("run", *options, "--executor", "inline").json
    assert (estimate["samples"], estimate["tokens"]) == (3, summary["tokens"])
    assert [name for name in read_tar(out / "a.tar") if not name.endswith("tokens.json")] == [
        *("a.0.tokens.npy", "a.3.tokens.npy", "a.json"),
        *("b.0.0.tokens.npy", "b.0.1.tokens.npy", "b.json"),
        "c.json",
    ]
    verified = shardtok_here("verify", out, "--recompute", 3, "--json")
    assert verified.returncode == 0, verified.stderr
    again = verified.json["recompute"]
    assert (again["tokens"], again["agreement"]) == (summary["tokens"], 1)
    assert shardtok_here("report", out, "--html", tmp_path / "report.html").returncode == 0
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 2


def test_pair_dataset_reads_the_same_files(tables):
    assert pair_captions(tables) == [f"caption {n}" for n in range(12)]
