import gzip
import io
import pickle
from dataclasses import replace

import pyarrow as pa
import pytest
from PIL import Image

import pipeline
from pipeline.errors import UsageError
from pipeline.execution import runner
from pipeline.execution.attempt import Attempt
from pipeline.images.decode import OpenImage
from pipeline.model.generate import generate_checkpoint
from pipeline.tokenize import reuse
from tests.support.clip import WORDS, save_transformers
from tests.support.corpus import image_bytes, read_tar, shard_bytes, write_tar
from tests.support.parquet import IMAGE, captioned, cell, picture, write_parquet
from tests.support.standin import raise_while_loading
from tests.support.tables import edit_tar, keys_in, table_rows, write_list


def work(summary):
    run = summary.as_json()["run"]
    assert summary.exit_status == 0
    return run["images"], run["reused"]


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], OpenImage.decode
    monkeypatch.setattr(OpenImage, "decode", lambda self: calls.append(1) or decode(self))
    return calls


def test_an_edited_shard_encodes_and_decodes_only_its_new_images(job, corpus, out, clean, decoded):
    job()
    old = read_tar(corpus / "00001.tar")
    moved = {"0010002.jpg": None, "0010002.txt": None, "0010002.json": None}
    new = {"0010000.txt": b"new", "0010001.jpg": image_bytes(99), "z.photo.png": old["0010002.jpg"]}
    edit_tar(corpus / "00001.tar", moved | new)
    decoded.clear()
    assert (work(job()), len(decoded)) == ((1, 5), 1)
    assert shard_bytes(out) == clean()


def test_the_copies_of_one_image_are_merged_once(job, tmp_path, out, monkeypatch):
    copies = 50
    write_tar(tmp_path / "in/a.tar", {f"{n}.jpg": image_bytes(0) for n in range(copies)})
    job(input=tmp_path / "in")
    loaded, loads = [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda data: loaded.append(1) or loads(data))
    again = job(input=tmp_path / "in", output=tmp_path / "again", reuse=out, decode_threads=1)
    assert (work(again), len(loaded)) == ((0, copies), copies)
    assert shard_bytes(tmp_path / "again") == shard_bytes(out)


def test_a_second_view_encodes_only_that_view(job, tmp_path, out, clean):
    job(view="square:64")
    views = ["big=square:64", "small=square:32"]
    assert work(job(output=tmp_path / "two", view=views, reuse=out)) == (24, 24)
    assert shard_bytes(tmp_path / "two") == clean(view=views)


def test_a_recompressed_corpus_and_a_wider_filter(job, corpus, tmp_path, out, clean):
    job(min_side=140)
    (tmp_path / "gz").mkdir()
    for tar in corpus.iterdir():
        (tmp_path / f"gz/{tar.name}.gz").write_bytes(gzip.compress(tar.read_bytes()))
    assert work(job(input=tmp_path / "gz", output=tmp_path / "all", reuse=out)) == (12, 12)
    assert shard_bytes(tmp_path / "all") == clean()


def test_a_subset_of_the_same_inputs_loads_no_encoder(job, tmp_path, out, decoded, caplog):
    job()
    decoded.clear()
    options = {"output": tmp_path / "few", "reuse": out, "where": "json.index < 2"}
    with caplog.at_level("INFO", "pipeline"):
        summary = job(encoder=raise_while_loading, **options)
    assert (work(summary), decoded) == ((0, 8), [])
    assert "asks for no GPU" in caplog.text
    assert summary.settings["device"] == {"simulated": 4}


def test_without_a_gpu_the_encoder_loads_once_a_new_image_turns_up(job, corpus, out, clean):
    job()
    edit_tar(corpus / "00000.tar", {"0000000.txt": b"new"})
    assert work(job(encoder=raise_while_loading, gpus_per_worker=0)) == (0, 6)
    edit_tar(corpus / "00000.tar", {"new.jpg": image_bytes(99)})
    assert work(job(gpus_per_worker=0)) == (1, 6)
    assert shard_bytes(out) == clean()


def test_another_models_ids_are_refused(job, tmp_path, out):
    job()
    generate_checkpoint(tmp_path / "other", depth=1)
    with pytest.raises(UsageError, match="another model"):
        job(output=tmp_path / "2", model=tmp_path / "other", reuse=out)


def test_a_damaged_shard_gives_nothing(job, tmp_path, out, clean):
    job()
    data = bytearray((out / "00002.tar").read_bytes())
    data[512 + 130] ^= 1
    (out / "00002.tar").write_bytes(data)
    assert work(job(output=tmp_path / "2", reuse=out)) == (6, 18)
    assert shard_bytes(tmp_path / "2") == clean()


def test_stricter_limits_hold_for_reused_images_too(job, tmp_path, out):
    job()
    summary = job(output=tmp_path / "2", reuse=out, max_megapixels=0.025)
    assert summary.reasons("skipped") == {"too_large": 12}


def test_a_mirrored_view_and_the_later_pages_are_encoded(job, tmp_path, out, clean):
    pages = [Image.open(io.BytesIO(image_bytes(n))) for n in range(3)]
    pages[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=pages[1:])
    shard = write_tar(tmp_path / "in/a.tar", {"a.tiff": file.getvalue()})
    job(input=shard, view="square:64")
    more = {"input": shard, "pages": "all", "view": ["a=square:64", "b=square:64+flip"]}
    assert work(job(output=tmp_path / "2", reuse=out, **more)) == (5, 1)
    assert shard_bytes(tmp_path / "2") == clean(**more)
    (tmp_path / "2/a.parquet").unlink()
    assert work(job(output=tmp_path / "2", add_tables=True, **more)) == (0, 6)
    assert shard_bytes(tmp_path / "2") == clean(**more)


def test_parquet_rows_keep_their_ids_when_they_move(job, tmp_path, out, clean):
    file = write_parquet(tmp_path / "in/a.parquet", captioned([1, 2, 3]))
    job(input=file)
    write_parquet(file, captioned([3, 4, 1]))
    assert work(job(input=file)) == (1, 2)
    assert shard_bytes(out) == clean(input=file)


def test_without_a_table_another_parquet_column_is_not_taken_for_the_same(
    job, tmp_path, out, clean
):
    columns = {name: pa.array([cell(picture(n))], IMAGE) for name, n in (("a", 0), ("b", 4))}
    file = write_parquet(tmp_path / "in/a.parquet", columns)
    job(input=file, images="a", drop="b")
    (out / "a.parquet").unlink()
    other = {"input": file, "images": "b", "drop": "a"}
    assert work(job(output=tmp_path / "2", reuse=out, **other)) == (1, 0)
    assert shard_bytes(tmp_path / "2") == clean(**other)


def test_a_selection_does_not_pass_on_the_ids_of_truncated_images(job, tmp_path, out):
    members = {"whole.jpg": image_bytes(1), "cut.jpg": image_bytes(2)[:-900]}
    shard = write_tar(tmp_path / "in/a.tar", members)
    assert work(job(input=shard, allow_truncated=True)) == (2, 0)
    pipeline.select(out, to=tmp_path / "few", where="width > 0", executor="inline")
    summary = job(input=shard, output=tmp_path / "2", reuse=tmp_path / "few")
    assert summary.reasons("skipped") == {"truncated_image": 1}


def test_an_isolated_attempt_reuses_selects_and_removes_like_any_other(
    job, corpus, tmp_path, out, own_cache, monkeypatch
):
    options = {"input": corpus / "00000.tar", "reuse": out, "where": "json.index > 0"}
    options["omit"] = write_list(tmp_path / "omit.txt", "0000001")
    options["filter"] = "tests.support.tables:short_index"
    job(input=options["input"], min_side=140)
    pipeline.remove(out, list=write_list(tmp_path / "gone.txt", "0000003"))
    job(output=tmp_path / "plain", **options)
    monkeypatch.setattr(runner, "Attempt", lambda *each: replace(Attempt(*each), isolated=True))
    summary = job(output=tmp_path / "isolated", **options)
    assert (work(summary), summary.unmatched["omit"]["count"]) == ((1, 1), 0)
    assert shard_bytes(tmp_path / "isolated") == shard_bytes(tmp_path / "plain")
    assert table_rows(tmp_path / "isolated") == table_rows(tmp_path / "plain")


def test_a_lost_table_is_added_without_the_encoder(job, out):
    job()
    tars, table = shard_bytes(out), (out / "00001.parquet").read_bytes()
    (out / "00001.parquet").unlink()
    assert job().shards["processed"] == 0
    assert work(job(encoder=raise_while_loading, add_tables=True, gpus_per_worker=0)) == (0, 6)
    assert (shard_bytes(out), (out / "00001.parquet").read_bytes()) == (tars, table)
    assert job(add_tables=True).shards["processed"] == 0


@pytest.mark.parametrize(
    ("size", "scaled", "pillow", "doubted"),
    [
        ((1080, 2400), (512, 1138), "13.0.0", True),
        ((1080, 2400), (512, 1138), "12.1.0", False),
        ((1080, 1440), (512, 683), "13.0.0", False),
        ((100, 300), (512, 1536), "13.0.0", False),
        ((40, 6000), (16, 2400), "12.3.0", True),
    ],
)
def test_ids_that_pillow_may_have_scaled_in_another_order(size, scaled, pillow, doubted):
    geometry = {"original_size": size, "scaled_size": scaled}
    assert reuse.may_be_misordered(geometry, {"pillow": pillow}) is doubted


def test_scores_are_kept_where_the_caption_is(tmp_path, tiny_model, decoded):
    clip = save_transformers(tmp_path / "siglip", "siglip")
    members = {}
    for n in range(6):
        members |= {f"{n}.jpg": image_bytes(n), f"{n}.txt": f"{WORDS[n]} {WORDS[n + 1]}".encode()}
    shard = write_tar(tmp_path / "in/a.tar", members)

    def run(name, **options):
        job = {"input": shard, "model": tiny_model, "clip": clip, "executor": "inline", **options}
        decoded.clear()
        return work(pipeline.run(pipeline.Job(output=tmp_path / name, **job))), len(decoded)

    assert run("all") == ((6, 0), 6)
    scores = {row["key"]: row["clip_score"] for row in table_rows(tmp_path / "all")}
    ranked = sorted(scores, key=scores.get)
    assert run("top", reuse=tmp_path / "all", min_clip_score=scores[ranked[4]]) == ((0, 2), 0)
    assert set(keys_in(tmp_path / "top")) == set(ranked[4:])
    assert {row["key"]: row["clip_score"] for row in table_rows(tmp_path / "top")} == scores
    assert read_tar(tmp_path / "top/a.tar").items() <= read_tar(tmp_path / "all/a.tar").items()
    assert run("more", reuse=tmp_path / "top", min_clip_score=scores[ranked[3]] - 1e-5) == (
        (1, 2),
        1,
    )
    edit_tar(shard, {"0.txt": WORDS[9].encode()})
    assert run("all") == ((0, 6), 1)
    changed = {
        r["key"] for r in table_rows(tmp_path / "all") if r["clip_score"] != scores[r["key"]]
    }
    assert changed == {"0"}
