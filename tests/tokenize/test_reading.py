"""What a run decides, says and refuses about its inputs."""

import io
import json
import logging
import os
import sys

import pytest
from PIL import Image

from pipeline.cli.summary import summary_lines
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, tar_bytes, write_tar
from tests.support.pictures import run_capped

JPEG = image_bytes()


@pytest.fixture
def heic():
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.open(io.BytesIO(JPEG))).save(file)
    return file.getvalue()


def said(summary):
    return "\n".join(summary_lines(summary))


def test_heic_fields_are_images_unless_the_output_began_without_them(job, heic, tmp_path, out):
    folder, old = tmp_path / "in", tmp_path / "old"
    write_tar(folder / "a.tar", {"a.jpg": JPEG, "a.raw.heic": heic})
    job(input=folder)
    assert "a.raw.tokens.npy" in read_tar(out / "a.tar")
    job(input=folder, output=old, heic_jxl=False)
    recipe = json.loads((old / "_meta/dataset.json").read_text())["recipe"]
    write_tar(folder / "b.tar", {"b.jpg": JPEG, "b.raw.heic": heic})
    assert job(input=folder, output=old).shards["processed"] == 1
    assert read_tar(old / "b.tar")["b.raw.heic"] == heic
    assert "heic_jxl" not in recipe
    assert json.loads((old / "_meta/dataset.json").read_text())["recipe"] == recipe


def test_the_summary_names_the_codecs_extra(job, heic, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    members = {"a.jp2.jpg": b"8BPS", "b.heic": heic, "c.jpg": JPEG, "d.jpg": JPEG}
    summary = job(input=write_tar(tmp_path / "in/a.tar", members))
    assert summary.reasons("skipped") == {"unsupported_image": 2}
    assert "1 image in HEIC or JPEG XL could not be read; install shardtok's codecs" in said(
        summary
    )


@pytest.mark.parametrize(("successes", "status"), [(0, 0), (5, 1)])
def test_an_empty_tar_is_done_if_img2datasets_statistics_say_so(job, tmp_path, successes, status):
    write_tar(tmp_path / "in/00000.tar", {})
    (tmp_path / "in/00000_stats.json").write_text(json.dumps({"count": 9, "successes": successes}))
    assert job(input=tmp_path / "in").exit_status == status


def test_a_name_that_matches_nothing_is_reported_before_the_first_shard(job, caplog):
    with caplog.at_level(logging.WARNING):
        job(drop="jsno,TXT", images="jpg")
    (warning,) = [each for each in caplog.messages if "matches nothing" in each]
    assert warning.startswith("--drop jsno matches nothing in the first 18 samples")
    assert "jpg, json, txt" in warning


def test_a_run_whose_samples_were_all_filtered_warns(job):
    assert "Every readable sample was filtered" in said(job(min_side=5000))


def test_line_breaks_in_names_forge_no_line(tiny_model, tmp_path, out):
    forged = "x\nsamples   99 written"
    members = {f"{forged}.jpg": b"", **{f"{forged}!.{n}.jpg": JPEG for n in range(5)}}
    write_tar(tmp_path / f"in/{forged}.tar", members)
    (tmp_path / f"in/{forged}2.tar").write_bytes(b"")
    options = "--input", tmp_path / "in", "--output", out, "--model", tiny_model
    for command in (("plan", *options), ("run", *options, "--executor", "inline"), ("status", out)):
        done = shardtok_here(*command)
        assert "x\\nsamples" in done.stdout + done.stderr
        assert "\nsamples   99" not in done.stdout + done.stderr


def test_a_shards_name_need_not_be_utf_8(tiny_model, tmp_path, out):
    name = os.fsdecode(b"caf\xe9.tar")
    write_tar(tmp_path / "in" / name, {"a.jpg": JPEG, "b.jpg": b""})
    options = "--input", tmp_path / "in", "--output", out, "--model", tiny_model
    for command in (
        ("plan", *options),
        ("run", *options, "--executor", "inline"),
        ("status", out, "--skipped"),
        ("verify", out, "--recompute", 1),
        ("report", out, "--html", tmp_path / "report.html"),
    ):
        done = shardtok_here(*command)
        assert done.returncode == 0, done.stderr
    assert "a.tokens.npy" in read_tar(out / name)


def test_long_names_and_many_fields_cost_their_samples_and_little_memory(tmp_path):
    members = [("a.jpg", JPEG), ("k" * 5000 + ".jpg", JPEG), ("c.jpg", JPEG)]
    members += [(f"c.{n}{'x' * 60_000}", b"") for n in range(1500)]
    members += [("d.jpg", JPEG), *((f"d.{n}", b"") for n in range(5000))]
    (tmp_path / "a.tar.gz").write_bytes(tar_bytes(members, "w:gz"))
    work = """
        for sample in read_samples(open(sys.argv[1], "rb"), limit_names=True):
            print(len(sample.key), sample.problem and sample.problem.reason)
        """
    setup = "from tests.support.corpus import read_samples; import pipeline.shards.formats"
    printed = run_capped(setup, work, 40, tmp_path / "a.tar.gz")
    assert printed == ["1", "None", "101", "too_large", "1", "too_large", "1", "too_large"]


def test_field_names_cannot_bloat_the_outputs_records(job, tmp_path, out):
    members = {}
    for key in range(60):
        members |= {f"{key}.jpg": JPEG} | {f"{key}.{key}-{n}{'x' * 200}": b"" for n in range(50)}
    assert job(input=write_tar(tmp_path / "in/a.tar", members)).samples["written"] == 60
    assert sum(path.stat().st_size for path in (out / "_meta").rglob("*.*")) < 40_000
