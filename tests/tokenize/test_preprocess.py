"""Samples without images, with unreadable ones, with many pages, and over the limits."""

import io

import numpy as np
from PIL import Image

from pipeline.cli.summary import summary_lines
from pipeline.job.options import Job
from pipeline.output.layout import Output
from pipeline.shards.sample import Sample
from pipeline.tokenize.members import MAX_IMAGES
from pipeline.tokenize.preprocess import Preprocessor
from pipeline.tokenize.selection import open_selection
from tests.support.corpus import image_bytes, read_tar, write_tar

JPEG, PNGS = image_bytes(), [image_bytes(n, (128 + 32 * n, 128), "PNG") for n in range(3)]


def tiff(images):
    file = io.BytesIO()
    images[0].save(file, "TIFF", save_all=True, append_images=images[1:])
    return file.getvalue()


PAGES = tiff([Image.open(io.BytesIO(each)) for each in PNGS])


def prepare(fields, **options):
    job = Job(input="-", output="-", **options)
    selection = open_selection(job, Output.at(job.output))
    return Preprocessor(job, 16, selection=selection).prepare(Sample("a", fields))


def grids(prepared):
    return [image.grid_name for image in prepared.images]


def test_each_page_gives_the_pixels_of_its_own_file():
    prepared = prepare({"tiff": PAGES}, pages="all")
    assert grids(prepared) == ["0.tokens", "1.tokens", "2.tokens"]
    for page, png in zip(prepared.images, PNGS, strict=True):
        assert np.array_equal(page.pixels, prepare({"png": png}).images[0].pixels)
    assert (grids(first := prepare({"tiff": PAGES})), first.several_pages) == (["tokens"], 1)


def test_a_size_filter_sees_every_page():
    assert prepare({"tiff": PAGES}, pages="all", max_aspect=1.4).rows[0].reason == "max_aspect"


def test_a_dropped_image_leaves_the_others_their_numbers():
    fields = {"0.jpg": b"<html>", "1.jpg": JPEG[:900], "2.jpg": JPEG, "txt": b"a"}
    assert prepare(fields).error.field == "0.jpg"
    prepared = prepare(fields, bad_image="drop", keep_images=True)
    assert grids(prepared) == ["2.tokens"]
    assert list(prepared.fields) == ["2.tokens.npy", "2.tokens.json", "2.jpg", "txt"]
    reasons = {name: error.reason for name, error in prepared.dropped.items()}
    assert reasons == {"0.jpg": "corrupt_image", "1.jpg": "truncated_image"}


def test_a_dropped_page_has_a_name_of_its_own():
    prepared = prepare({"scan.tiff": PAGES}, pages="all", bad_image="drop", aspect_limit=1.4)
    assert grids(prepared) == ["scan.0.tokens", "scan.1.tokens"]
    assert list(prepared.dropped) == ["scan.2.tiff"]


def test_a_sample_without_a_readable_image_is_kept_only_as_text():
    bad = {"jpg": b"", "txt": b"a"}
    assert "--images" in prepare({"txt": b"a"}).error.detail
    assert prepare(bad, bad_image="drop").error.reason == "corrupt_image"
    assert prepare(bad, keep_text_only=True).error.reason == "corrupt_image"
    assert prepare(bad, bad_image="drop", keep_text_only=True).fields == {"txt": b"a"}
    assert prepare({"txt": b"a"}, keep_text_only=True, drop="txt").error.reason == "no_image"


def test_too_many_images_or_pixels_in_a_sample_are_refused_before_any_decoding():
    headers = {f"{number}.jpg": JPEG[:900] for number in range(MAX_IMAGES + 1)}
    assert "over 1,024 images" in prepare(headers).error.detail
    del headers["0.jpg"]
    assert "smaller --view" in prepare(headers, view="square:1024").error.detail


def test_the_summary_counts_dropped_images_and_samples_without_one(job, tmp_path, out):
    members = {"a.0.jpg": bytes(2_000_000), "a.1.jpg": JPEG, "b.txt": b"only text"}
    shard = write_tar(tmp_path / "in/a.tar", members)
    summary = job(input=shard, bad_image="drop", keep_text_only=True, max_member_mb=1)
    assert list(read_tar(out / "a.tar")) == ["a.1.tokens.npy", "a.1.tokens.json", "b.txt"]
    text = "\n".join(summary_lines(summary))
    assert "1 image of written samples: 1 too_large" in text
    assert "1 sample kept without an image" in text
