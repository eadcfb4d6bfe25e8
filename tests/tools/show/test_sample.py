import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.tools.show import search
from pipeline.tools.token_map import token_map
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, write_tar
from tests.support.operating import snapshot, tokenize
from tests.support.showing import CAPTION, show


def stored_ids(output, shard, key):
    return np.load(io.BytesIO(read_tar(output / shard)[f"{key}.tokens.npy"]))


def test_a_sample_is_found_by_its_key_and_only_its_shard_is_read(tokens, tmp_path):
    copy = shutil.copytree(tokens, tmp_path / "copy")
    for other in set(copy.rglob("*.tar")) - {copy / "part/b.tar"}:
        other.write_bytes(bytes(other.stat().st_size))
    before, shown = snapshot(copy), show(copy, "b", "--json").json
    assert snapshot(copy) == before
    assert (shown["shard"], shown["status"], shown["reason"]) == ("part/b.tar", "written", None)
    assert shown["grids"][0]["ids"] == stored_ids(tokens, "part/b.tar", "b").tolist()
    assert shown["fields"] == {"txt": {"bytes": len(CAPTION), "text": CAPTION}}
    assert [(each["field"], each["width"]) for each in shown["images"]] == [("png", 320)]
    assert "damaged" in show(copy, "a", status=1).stderr


def test_a_caption_cannot_forge_a_line_or_drive_the_terminal(tokens):
    text = show(tokens, "a").stdout
    assert [line for line in text.splitlines() if line.startswith("status")] == [
        "status    written"
    ]
    assert "two lines" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("key", "status", "reason"),
    [("ajunk", "skipped", "corrupt_image"), ("bsmall", "filtered", "min_side")],
)
def test_a_sample_that_was_left_out_says_why(tokens, key, status, reason):
    shown = show(tokens, key, "--json").json
    assert (shown["status"], shown["reason"], shown["grids"]) == (status, reason, [])
    assert reason in show(tokens, key).stdout


def test_a_removed_sample_shows_only_that_it_was_removed(tokens, tmp_path):
    copy, picture = shutil.copytree(tokens, tmp_path / "copy"), tmp_path / "a.png"
    (tmp_path / "list.txt").write_text("a\n")
    assert shardtok_here("remove", copy, "--list", tmp_path / "list.txt").returncode == 0
    shown = show(copy, "a", "--json").json
    assert (shown["status"], shown["images"], shown["fields"]) == ("removed", [], {})
    assert "was removed" in show(copy, "a", "--png", picture, status=2).stderr
    assert not picture.exists()


def test_a_selection_is_shown_and_reported_with_the_first_runs_images(tokens, tmp_path):
    subset = tmp_path / "subset"
    pipeline.select(tokens, to=subset, where="key != 'b'", executor="inline")
    assert show(subset, "a", "--png", tmp_path / "a.png").stderr == ""
    assert show(subset, "b", "--json").json["reason"] == "where"
    assert shardtok_here("report", subset, "--html", tmp_path / "page.html").stderr == ""
    page = (tmp_path / "page.html").read_text()
    assert "--where key != &#39;b&#39;" in page and "no input" not in page


def test_a_key_in_two_shards_needs_the_shard(tokens):
    assert (
        "part/a.tar, part/b.tar. Choose one with --shard" in show(tokens, "same", status=2).stderr
    )
    for naming in (
        ["same", "--shard", "part/b.tar"],
        ["same", "--shard=part/b"],
        ["part/b.tar:same"],
    ):
        assert show(tokens, *naming, "--json").json["fields"]["txt"]["text"] == "b"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nobody"], "has a sample nobody"),
        (["a", "--shard=part/b.tar"], "has no sample a"),
        (["a", "--shard=../x.tar"], "has no shard ../x.tar"),
    ],
)
def test_what_is_not_there_is_a_usage_error(tokens, arguments, message):
    assert message in show(tokens, *arguments, "--json", status=2).json["error"]


def test_a_large_output_is_searched_only_where_the_key_points(tokens, tiny_model, monkeypatch):
    monkeypatch.setattr(search, "MOST_SAMPLES", 3)
    assert "too large to be searched" in show(tokens, "a", status=2).stderr
    for number in "01":
        members = {f"0000{number}0000.jpg": image_bytes(), f"0000{number}0001.jpg": image_bytes()}
        corpus = write_tar(tokens.parent / f"img2dataset/in/0000{number}.tar", members).parent
    assert show(tokenize(corpus, tiny_model), "000010001", "--json").json["shard"] == "00001.tar"


def test_an_output_without_tables_is_shown_by_its_shard():
    output = Path(__file__).parents[2] / "fixtures/format-1/output"
    shard = min(output.glob("*.tar")).name
    key = min(read_tar(output / shard)).partition(".")[0]
    assert show(output, key, "--shard", shard, "--json").json["grids"]
    assert "lacks the sample tables" in show(output, "nobody", status=2).stderr


def test_the_picture_has_the_encoders_pixels_beside_the_ids(tokens, tmp_path):
    assert show(tokens, "a", "--png", tmp_path / "a.png", "--json").json["png"].endswith("a.png")
    sheet = Image.open(tmp_path / "a.png")
    original = Image.open(io.BytesIO(image_bytes(1, (320, 256), "PNG")))
    ids = token_map(stored_ids(tokens, "part/a.tar", "a"), 16)
    for left, expected in (16, original), (352, ids):
        assert sheet.crop((left, 42, left + 320, 298)).tobytes() == expected.tobytes()

    show(tokens, "asmall", "--png", tmp_path / "filtered.png")
    assert Image.open(tmp_path / "filtered.png").width < 320
    assert "cannot draw" in show(tokens, "ajunk", "--png", tmp_path / "x.png", status=2).stderr
    assert "must end in .png" in show(tokens, "a", "--png", tokens / "index.json", status=2).stderr


def test_each_page_of_a_tiff_is_drawn(tiny_model, tmp_path):
    members = {}
    for key, side in ("kept", 256), ("small", 16):
        first, second = (Image.new("RGB", (side, side), colour) for colour in ("red", "blue"))
        first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[second])
        members[f"{key}.scan.tiff"] = file.getvalue()
    corpus = write_tar(tmp_path / "in/a.tar", members).parent
    output = tokenize(corpus, tiny_model, pages="all", min_side=30)
    for key in "kept", "small":
        show(output, key, "--png", tmp_path / "pages.png")
        sheet = Image.open(tmp_path / "pages.png")
        assert [sheet.getpixel((100, y)) for y in (100, 400)] == [(255, 0, 0), (0, 0, 255)]


def test_without_its_input_a_sample_is_drawn_as_tokens_alone(corpus, tiny_model, tmp_path):
    output = tokenize(corpus, tiny_model)
    shutil.rmtree(corpus)
    assert "image is not drawn" in show(output, "0010002", "--png", tmp_path / "a.png").stderr
    assert Image.open(tmp_path / "a.png").format == "PNG"


def test_it_works_on_s3_through_a_job_file(corpus, tiny_model, s3, tmp_path):
    output = tokenize(corpus, tiny_model, output=f"{s3}/tokens")
    (job := tmp_path / "job.yaml").write_text(f"input: {corpus}\noutput: {output}\n")
    shown = show(job, "0020001", "--png", f"{s3}/a.png", "--json").json
    assert (shown["shard"], shown["png"]) == ("00002.tar", f"{s3}/a.png")
