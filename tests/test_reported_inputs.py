"""The files in ../shared/inputs, made after public bug reports, through the real commands."""

import io
import json

import pytest
from PIL import Image
from torch.utils.data import DataLoader

from pipeline import TokenDataset
from tests.support.commands import shardtok_here
from tests.support.corpus import read_tar, write_tar
from tests.support.training import pair_captions, write_text_tokenizer

MISSING_PIXELS = {"truncated_image", "corrupt_image"}


@pytest.fixture(scope="module")
def cases(shared):
    if not (shared / "inputs").is_dir():
        pytest.skip("the cases in ../shared/inputs are absent")
    return shared / "inputs"


@pytest.fixture
def run(cases, tiny_model, out):
    def run(shard, *flags):
        places = "--input", cases / "shards" / shard, "--output", out, "--model", tiny_model
        done = shardtok_here("run", *places, "--executor", "inline", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return done

    return run


def skips(output):
    return shardtok_here("status", output, "--skipped", "--json").json_lines


def test_each_image_gives_its_twins_ids_or_is_skipped_with_the_right_reason(run, cases, tmp_path):
    members = {path.name: path.read_bytes() for path in sorted((cases / "images").iterdir())}
    centre = io.BytesIO()
    Image.open(cases / "images/crop_box.avif").crop((32, 24, 96, 72)).save(centre, "PNG")
    members["centre.png"] = centre.getvalue()
    run(write_tar(tmp_path / "in/all.tar", members), "--max-skipped", 1)
    written = read_tar(tmp_path / "out/all.tar")
    ids = {name.split(".")[0]: data for name, data in written.items() if name.endswith(".npy")}
    reasons = {row["key"]: row["reason"] for row in skips(tmp_path / "out")}
    keys = [name.split(".")[0] for name in members]
    assert sorted([*ids, *reasons]) == sorted(keys)
    assert ids["no_end_marker"] == ids["whole"]
    assert ids["crop_box"] == ids["centre"]
    assert reasons["signed_8_bit"] == "unsupported_image"
    for key in keys:
        kind = key.partition("_")[0]
        if kind == "cut":
            assert reasons[key] in MISSING_PIXELS
        elif kind in ("colour", "grey"):
            assert ids.get(key) == ids[kind] or reasons[key] == "unsupported_image"


@pytest.mark.parametrize(
    ("shard", "flags", "written", "skipped", "said"),
    [
        ("long_keys.tar", [], 3, 0, "wids cannot read such names"),
        ("hard_links.tar", [], 2, 2, "--hard-dereference"),
        ("underscored_folder.tar", [], 3, 0, "2 samples had a key in a folder"),
        ("dotted_names.tar", [], 2, 0, "warning: dotted_names.tar: cat.0.jpg"),
        ("volume_label.tar", [], 3, 0, ""),
        ("padded.tar.xz", [], 3, 0, ""),
        ("no_end_blocks.tar", ["--allow-truncated"], 3, 0, "no_end_blocks.tar: the tar is cut"),
        ("scattered_json.tar", ["--drop", "json"], 2, 0, ""),
    ],
)
def test_every_sample_of_a_shard_is_accounted_for(run, shard, flags, written, skipped, said):
    done = run(shard, *flags)
    assert (done.json["samples"]["written"], done.json["samples"]["skipped"]) == (written, skipped)
    assert said in done.stderr if said else "warning" not in done.stderr


def test_wids_reads_keys_that_are_not_ascii(run, out, tmp_path):
    wids = pytest.importorskip("wids")
    assert "wids cannot" not in run("cjk_keys.tar").stderr
    dataset = wids.ShardListDataset(str(out / "index.json"), cache_dir=str(tmp_path))
    assert [dataset[place]["__key__"] for place in range(3)] == ["猫", "犬", "café"]


def test_captions_read_the_same_in_the_loaders_and_in_pack(run, cases, out, tmp_path):
    run("caption_encodings.tar")
    captions = [sample["txt"] for sample in TokenDataset(out)]
    assert captions == ["a cat", "a cat", b"caf\xe9", "a cat"]
    assert pair_captions(cases / "shards/caption_encodings.tar") == ["a cat"] * 3
    text = write_text_tokenizer(tmp_path / "text")
    options = "--length", 512, "--text-tokenizer", text, "--executor", "inline", "--json"
    packed = shardtok_here("pack", out, "--to", tmp_path / "packed", *options).json
    assert (packed["samples"]["written"], packed["skipped_by_reason"]) == (3, {"not_text": 1})


def test_json_that_is_too_deep_stays_bytes_in_a_loaders_worker(run, out):
    run("deep_json.tar")
    loader = DataLoader(TokenDataset(out), batch_size=None, num_workers=1, timeout=60)
    assert [type(sample["json"]) for sample in loader] == [bytes, dict]


@pytest.mark.parametrize(
    ("folder", "flags", "caption", "missing"),
    [
        ("gbk", ["--encoding", "gbk"], "一只小猫", []),
        ("splits", [], "train caption", ["test/0.jpg"]),
        ("mapping", ["--captions", "mapping.json"], "a cat", []),
    ],
)
def test_ingest_gives_each_image_its_own_caption(
    cases, out, monkeypatch, folder, flags, caption, missing
):
    monkeypatch.chdir(cases / "ingest")
    assert (
        shardtok_here("ingest", folder, "--output", out, *flags, "--json").json["missing"]
        == missing
    )
    assert json.loads(read_tar(out / "00000.tar")["000000000.json"])["captions"] == [caption]
