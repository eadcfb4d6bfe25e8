"""Odd corpora go through the real job, and give the ids of their clean twins or a cause."""

import gzip
import io
import json
import tarfile
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import pipeline
from pipeline.errors import UsageError
from pipeline.output.receipt import RECEIPTS, Receipt
from pipeline.output.summary import Summary
from pipeline.tools.ingest.sharding import ingest_images
from tests.support.corpus import image_bytes, read_tar, tar_bytes, write_tar
from tests.support.pictures import black_png, encoded, exif_with, noise, stored_for

CAT, DOG = image_bytes(1), image_bytes(2, format="PNG")


@dataclass
class Result:
    summary: Summary
    members: dict[str, bytes]
    skipped: list[tuple[str, str, str]]
    filtered: list[tuple[str, str]]

    def ids(self, name):
        return np.load(io.BytesIO(self.members[f"{name}.tokens.npy"])).tolist()

    def geometry(self, name):
        return json.loads(self.members[f"{name}.tokens.json"])

    @property
    def keys(self):
        return list(dict.fromkeys(name.partition(".")[0] for name in self.members))


@pytest.fixture
def run(tmp_path_factory, tiny_model):
    def run(source, output=None, **options):
        """`source` is a path, or the members of one shard."""
        if isinstance(source, dict | list):
            source = write_tar(tmp_path_factory.mktemp("in") / "0.tar", source)
        output = output or tmp_path_factory.mktemp("out")
        # With a batch for each image, an image's ids cannot depend on its neighbours.
        options = {"view": "square:64", "token_budget": 1, "executor": "inline", **options}
        summary = pipeline.run(
            pipeline.Job(input=source, output=output, model=tiny_model, **options)
        )
        receipts = [Receipt.parse(p.read_bytes()) for p in sorted((output / RECEIPTS).glob("*"))]
        return Result(
            summary,
            {k: v for tar in sorted(output.glob("*.tar")) for k, v in read_tar(tar).items()},
            [(row["key"], row["field"], row["reason"]) for r in receipts for row in r.skipped],
            [(row["key"], row["reason"]) for r in receipts for row in r.filtered],
        )

    return run


def tokens(*stems):
    return {f"{stem}.tokens.{end}" for stem in stems for end in ("npy", "json")}


def test_twins_give_the_same_ids(run):
    pixels = noise(96, 64)
    pixels[:20] = 255
    hidden = np.dstack([pixels, np.full((64, 96), 255, np.uint8)])
    hidden[:20] = 0
    grey = pixels[..., 0]
    pages = {"save_all": True, "append_images": [Image.new("RGB", (96, 64))]}
    twins = {
        "clean.png": encoded(pixels, "PNG"),
        "misnamed.JPG": encoded(pixels, "BMP"),
        "turned.jfif": encoded(stored_for(pixels, 6), "PNG", exif=exif_with(6)),
        "mirrored.TIF": encoded(stored_for(pixels, 5), "TIFF", exif=exif_with(5)),
        "alpha.png": encoded(hidden, "PNG"),
        "animated.webp": encoded(pixels, "WEBP", lossless=True, **pages),
        "pages.tiff": encoded(pixels, "TIFF", **pages),
    }
    greys = {"grey.png": encoded(grey, "PNG"), "deep.png": encoded(grey * np.uint16(257), "PNG")}
    result = run(twins | greys)
    for key in (name.partition(".")[0] for name in twins):
        assert result.ids(key) == result.ids("clean"), key
        assert result.geometry(key)["original_size"] == [96, 64]
    assert result.ids("deep") == result.ids("grey") != result.ids("clean")
    assert result.summary.counts["several_pages"] == 1


def test_several_images_are_named_by_stem_or_else_by_extension(run):
    result = run(
        {
            "cat.jpg": CAT,
            "dog.png": DOG,
            "a.left.jpg": CAT,
            "a.Right.PNG": DOG,
            "a.__Notes.TXT": b"\xff as it is",
            "b.jpg": CAT,
            "b.png": DOG,
            "c.x.jpg": CAT,
            "c.X.png": DOG,
            "c.jpg": DOG,
        }
    )
    cats, dogs = ("cat", "a.left", "b.jpg", "c.x.jpg"), ("dog", "a.Right", "b.png", "c.X.png", "c")
    assert set(result.members) == tokens(*cats, *dogs) | {"a.__Notes.TXT"}
    assert result.ids("cat") != result.ids("dog")
    for first, *others in (cats, dogs):
        assert all(result.ids(other) == result.ids(first) for other in others)
    assert result.geometry("a.Right")["source"] == "Right.PNG"
    assert result.members["a.__Notes.TXT"] == b"\xff as it is"


def test_named_views_give_what_each_gives_alone(run):
    members = {"a.left.jpg": CAT, "b.png": DOG}
    both = run(members, view=["lo=square:32", "hi=square:64"])
    assert set(both.members) == tokens("a.left.lo", "a.left.hi", "b.lo", "b.hi")
    for name, view in (("lo", "square:32"), ("hi", "square:64")):
        alone = run(members, view=view)
        for stem in ("a.left", "b"):
            assert both.ids(f"{stem}.{name}") == alone.ids(stem)
            assert both.geometry(f"{stem}.{name}") == alone.geometry(stem)


@pytest.mark.parametrize(
    ("options", "tokenized", "copied"),
    [
        ({}, ["a", "a.mask"], ["txt", "bin"]),
        ({"images": "JPG"}, ["a"], ["mask.png", "txt", "bin"]),
        ({"images": "bin"}, ["a"], ["jpg", "mask.png", "txt"]),
        ({"drop": "Mask.png,bin"}, ["a"], ["txt"]),
        ({"keep_images": True, "drop": "txt"}, ["a", "a.mask"], ["jpg", "mask.png", "bin"]),
    ],
)
def test_options_choose_what_is_tokenized_and_what_is_copied(run, options, tokenized, copied):
    members = {"a.jpg": CAT, "a.mask.png": DOG, "a.txt": b"a cat", "a.bin": CAT}
    result = run(members, **options)
    assert set(result.members) == tokens(*tokenized) | {f"a.{field}" for field in copied}
    assert all(result.members[f"a.{field}"] == members[f"a.{field}"] for field in copied)


def test_a_sample_is_written_whole_or_skipped_with_its_cause(run):
    members = [
        *[("z.txt", b"first"), ("z.jpg", CAT)],
        *[("half.left.jpg", CAT), ("half.right.jpg", b"<html>"), ("half.txt", b"")],
        *[("cut.jpg", CAT[:-500]), ("text.txt", b"alone"), ("strip.png", black_png(201, 1))],
        *[("twice.jpg", CAT), ("twice.txt", b"one"), ("twice.txt", b"two")],
        *[("clash.jpg", CAT), ("clash.tokens.npy", b"theirs")],
        *[("z.jpg", DOG), ("a.jpg", CAT)],
    ]
    result = run(members, max_skipped=1)
    assert result.keys == ["z", "a"] and result.ids("z") == result.ids("a")
    assert result.skipped == [
        ("half", "right.jpg", "corrupt_image"),
        ("cut", "jpg", "truncated_image"),
        ("text", None, "no_image"),
        ("strip", "png", "extreme_aspect"),
        ("twice", "txt", "duplicate_key"),
        ("clash", "tokens.npy", "duplicate_key"),
        ("z", "jpg", "duplicate_key"),
    ]
    assert result.summary.samples == {"written": 2, "skipped": 7, "filtered": 0, "removed": 0}
    mended = run(members, allow_truncated=True, aspect_limit=201, drop="tokens.npy")
    assert mended.keys == ["z", "cut", "strip", "clash", "a"]


def test_filtered_samples_are_counted_apart_and_never_fail_a_shard(run):
    members = {
        "kept.png": black_png(64, 128),
        "small.png": black_png(63, 64),
        "long.png": black_png(64, 129),
        "strip.png": black_png(64 * 201, 64),
        "pair.left.jpg": CAT,
        "pair.right.png": black_png(8, 8),
    }
    result = run(members, min_side=64, max_aspect=2, max_skipped=0)
    assert result.keys == ["kept"] and not result.skipped
    assert dict(result.filtered) == {
        "small": "min_side",
        "pair": "min_side",
        "long": "max_aspect",
        "strip": "max_aspect",
    }
    nothing = run(members, min_side=1000, max_aspect=2, max_skipped=0)
    assert nothing.summary.samples == {"written": 0, "skipped": 0, "filtered": 5, "removed": 0}
    assert (nothing.summary.shards["done"], nothing.summary.exit_status) == (1, 0)


def test_a_bad_tar_fails_by_name_and_costs_no_other(run, tmp_path):
    apart = {"a.jpg": CAT, "b.jpg": CAT, "a.txt": b"a", "b.txt": b"b"}
    write_tar(tmp_path / "apart.tar", apart)
    (tmp_path / "cut.tar").write_bytes(tar_bytes({"a.jpg": CAT, "b.jpg": CAT})[: len(CAT) + 2000])
    (tmp_path / "page.tar").write_text("<html>Slow down</html>")
    (tmp_path / "packed.tar").write_bytes(gzip.compress(tar_bytes({"good.jpg": CAT})))
    result = run(tmp_path)
    assert {failure["shard"]: failure["reason"] for failure in result.summary.failed} == {
        "apart.tar": "scattered_samples",
        "cut.tar": "truncated_shard",
        "page.tar": "not_a_tar",
    }
    assert "tar --sort=name" in result.summary.failed[0]["detail"]
    assert (result.keys, result.summary.exit_status) == (["good"], 1)


def test_odd_keys_stay_member_names_and_never_become_paths(run, tmp_path):
    keys = ["./v1.2/a", "猫" * 90, "../../escaped", f"{tmp_path}/absolute", "caf\udce9"]
    output = tmp_path / "deep" / "out"
    members = {f"{key}.jpg": CAT for key in keys} | {"caf\udce8.jpg": b"skipped"}
    result = run(members | {"._a.jpg": b"macOS", "README": b""}, output)
    assert [name for name in result.members if name.endswith("npy")] == [
        f"{key}.tokens.npy" for key in keys
    ]
    assert result.skipped == [("caf\udce8", "jpg", "corrupt_image")]
    assert all(output in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_a_tar_that_img2dataset_is_writing_is_left_for_the_next_run(run, tmp_path, caplog):
    corpus, output = tmp_path / "corpus", tmp_path / "out"
    for number in range(2):
        write_tar(corpus / f"0000{number}.tar", {f"{number}.jpg": CAT})
        (corpus / f"0000{number}.parquet").write_bytes(b"PAR1")
    (corpus / "00000_stats.json").write_text("{}")
    caplog.set_level("INFO", "pipeline")
    first = run(corpus, output)
    assert (first.keys, first.summary.exit_status) == (["0"], 0)
    assert "00001.tar" in caplog.text
    (corpus / "00001_stats.json").write_text("{}")
    second = run(corpus, output)
    assert (second.keys, second.summary.shards["processed"]) == (["0", "1"], 1)


def test_inputs_that_would_share_a_name_are_refused_even_in_separate_runs(run, tmp_path):
    output = tmp_path / "out"
    plain = write_tar(tmp_path / "corpus/a.tar", {"plain.jpg": CAT})
    packed = write_tar(tmp_path / "corpus/a.tgz", {"packed.jpg": CAT}, "w:gz")
    with pytest.raises(UsageError, match=r"a\.tar and a\.tgz"):
        run(plain.parent, output)
    run(plain, output)
    with pytest.raises(UsageError, match=r"a\.tar and a\.tgz"):
        run(packed, output)
    assert run(plain, output).keys == ["plain"]


def test_ingested_images_keep_their_captions_and_names(run, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, data in {"my.cat.JPEG": CAT, "my.cat.txt": b"a cat", "dog.png": DOG}.items():
        (tmp_path / "photos" / name).write_bytes(data)
    ingest_images(str(tmp_path / "photos"), str(tmp_path / "shards"))
    result = run(tmp_path / "shards")
    assert json.loads(result.members["000000001.json"])["original_name"] == "my.cat.JPEG"
    assert result.members["000000001.txt"] == b"a cat"
    assert result.ids("000000001") == run({"a.jpg": CAT}).ids("a")


@pytest.mark.parametrize(
    ("name", "count"), [("sample.tgz", 90), ("image1.tar", 4), ("image2.tar", 3)]
)
def test_public_shards_give_all_their_samples_and_fields(run, shared, name, count):
    path = shared / "samples/shards" / name
    result = run(path, token_budget=None)
    assert result.summary.samples == {"written": count, "skipped": 0, "filtered": 0, "removed": 0}
    with tarfile.open(path) as tar:
        classes = {m.name: tar.extractfile(m).read() for m in tar if m.name.endswith(".cls")}
    assert len(classes) == (count if name == "sample.tgz" else 0)
    assert {k: v for k, v in result.members.items() if ".tokens." not in k} == classes


def test_a_public_shard_without_images_fails_with_the_fields_that_it_has(run, shared):
    (failure,) = run(shared / "samples/shards/mpdata.tar").summary.failed
    assert "no image, only the fields mp" in failure["detail"]


def test_every_public_image_but_the_truncated_one_is_tokenized(run, shared):
    paths = sorted((shared / "samples").glob("[ep]*/*.*"))
    members = {
        f"{p.stem.replace('.', '_')}-{p.suffix[1:]}{p.suffix}": p.read_bytes() for p in paths
    }
    result = run(members, view="native:128")
    assert result.skipped == [("truncated_jpeg-jpg", "jpg", "truncated_image")]
    assert len(result.keys) == len(paths) - 1 >= 27
    assert result.ids("basi2c08-png") == result.ids("basn2c08-png")
    assert result.geometry("s01n3p01-png")["processed_size"] == [128, 128]
    assert result.geometry("Portrait_6-jpg") == result.geometry("Portrait_1-jpg")
