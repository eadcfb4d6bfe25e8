"""Folders and zips become shards, once."""

import json
import os
import random
import resource
import zipfile

import fsspec.config
import pyarrow
import pyarrow.parquet
import pytest

from pipeline.errors import ReplacedError, UsageError
from pipeline.storage import Storage
from pipeline.tools.ingest.sharding import ingest_images
from tests.support.commands import shardtok, shardtok_here
from tests.support.corpus import image_bytes, read_samples, shard_bytes, write_tar
from tests.support.pictures import run_capped

FILES = {
    "a.jpg": image_bytes(0),
    "a.png": image_bytes(1, format="PNG"),
    "a.txt": b"\xef\xbb\xbfshared\r\n",
    "b/v1.2 é.JPEG": image_bytes(2),
    "b/v1.2 é.JPEG.TXT": "très bien".encode(),
    "b/c.jpg": image_bytes(3),
    "b/gone.txt": b"its image is missing",
    "b/d.mov": b"unsupported",
    "b/._c.jpg": b"resource fork",
    ".ipynb_checkpoints/a.jpg": image_bytes(0),
}


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_zip(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in random.Random(0).sample(sorted(files), len(files)):
            archive.writestr(name, files[name])
    return path


def samples_in(folder):
    found = []
    for path in sorted(folder.glob("*.tar")):
        with path.open("rb") as file:
            found += read_samples(file)
    return found


def captions_in(folder):
    details = [json.loads(sample.fields["json"]) for sample in samples_in(folder)]
    return {each["original_name"]: each["captions"] for each in details}


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "photos", FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_command_copies_images_with_their_captions_and_lists_the_rest(photos, out):
    done = shardtok("ingest", photos, "--output", out, "--shard-size", 3, "--json")
    assert done.json == {
        "output": str(out),
        "shards": {"total": 2, "processed": 2},
        "samples": {"written": 4, "missing": 1, "uncaptioned": 1, "too_large": 0, "ignored": 1},
        "missing": ["b/gone.txt"],
        "uncaptioned": ["b/c.jpg"],
        "too_large": [],
        "ignored": ["b/d.mov"],
    }
    assert list(shard_bytes(out)) == ["00000.tar", "00001.tar"]
    found = {sample.key: sample.fields for sample in samples_in(out)}
    assert [json.loads(fields.pop("json")) for fields in found.values()] == [
        {"original_name": "a.jpg", "captions": ["shared"]},
        {"original_name": "a.png", "captions": ["shared"]},
        {"original_name": "b/c.jpg", "captions": []},
        {"original_name": "b/v1.2 é.JPEG", "captions": ["très bien"]},
    ]
    assert found == {
        "000000000": {"jpg": FILES["a.jpg"], "txt": b"shared"},
        "000000001": {"png": FILES["a.png"], "txt": b"shared"},
        "000000002": {"jpg": FILES["b/c.jpg"]},
        "000000003": {"jpg": FILES["b/v1.2 é.JPEG"], "txt": "très bien".encode()},
    }


def test_the_command_names_what_is_missing_and_exits_2_for_a_faulty_file(photos, out, tmp_path):
    captions = tmp_path / "captions.txt"
    captions.write_text("file,title,caption\na.jpg,1st,one\nlost.jpg,2nd,two\n")
    arguments = "ingest", photos, "--output", out, "--captions", captions
    refused = shardtok(*arguments)
    assert refused.returncode == 2 and not out.exists()
    assert refused.stderr.startswith(f"error: {captions} has several columns")
    assert (
        "Missing images: 1\n  lost.jpg\n"
        in shardtok(*arguments, "--caption-column", "title").stdout
    )


def test_several_captions_are_all_kept_and_the_first_is_the_text(photos, out, tmp_path):
    write_folder(tmp_path, {"1.tsv": b"c.jpg#0\tone\nc.jpg#1\ttwo\n", "2.tsv": b"b/c.jpg\tthree\n"})
    files = [str(tmp_path / "1.tsv"), str(tmp_path / "2.tsv")]
    result = ingest_images(photos, out, captions=files, skip_uncaptioned=True)
    assert captions_in(out) == {"b/c.jpg": ["one", "two", "three"]}
    assert samples_in(out)[0].fields["txt"] == b"one"
    assert result.lists["uncaptioned"] == ["a.jpg", "a.png", "b/v1.2 é.JPEG"]


def test_each_folders_metadata_file_is_found(tmp_path, out):
    files = {f"{split}/0.jpg": FILES["a.jpg"] for split in ("test", "train", "val")}
    files["train/metadata.jsonl"] = b'{"file_name": "0.jpg", "text": "one"}'
    files["val/metadata.csv"] = b"file_name,text\n0.jpg,two"
    files["test/metadata.csv"] = b"scan,label\n0.jpg,7"
    ingest_images(write_folder(tmp_path / "set", files), out)
    assert captions_in(out) == {"test/0.jpg": [], "train/0.jpg": ["one"], "val/0.jpg": ["two"]}


@pytest.mark.parametrize("top", ["", "set/"])
@pytest.mark.parametrize("name", ["0.jpg", "./0.jpg"])
def test_a_metadata_file_captions_no_image_outside_its_folder(tmp_path, out, top, name):
    files = {f"{top}{split}/0.jpg": b"x" for split in ("train", "train2", "val")}
    files[f"{top}test/metadata.csv"] = f"file_name,text\n{name},test".encode()
    files[f"{top}train/metadata.csv"] = f"file_name,text\n{name},train".encode()
    result = ingest_images(write_zip(tmp_path / "z.zip", files), out)
    assert list(captions_in(out).values()) == [["train"], [], []]
    assert result.lists["missing"] == [f"{top}test/0.jpg"]


@pytest.mark.parametrize(
    ("case", "flags", "captions", "missing"),
    [
        ("gbk", ["--encoding", "gbk"], {"a.jpg": ["一只小猫"]}, []),
        ("splits", [], {"train/0.jpg": ["train caption"]}, ["test/0.jpg"]),
        ("mapping", ["--captions", "mapping.json"], {"a.jpg": ["a cat"]}, []),
    ],
)
def test_the_reported_cases_are_read_right(
    shared, out, monkeypatch, case, flags, captions, missing
):
    monkeypatch.chdir(shared / "inputs/ingest")
    done = shardtok_here("ingest", case, "--output", out, *flags, "--json")
    assert (captions_in(out), done.json["missing"]) == (captions, missing)


def test_a_signature_or_a_line_break_in_a_name_reaches_no_record_or_line(photos, out, tmp_path):
    names = ["a.jpg", "https://me:f00d@host/a b.jpg?sig=f00d", "x\nSamples: 9.jpg"]
    file = tmp_path / "captions.json"
    file.write_text(json.dumps([{"file": name, "text": "cat"} for name in names]))
    printed = shardtok_here("ingest", photos, "--output", out, "--captions", file).stdout
    assert "Missing images: 2\n  https://host/a b.jpg\n  x\\nSamples: 9.jpg\n" in printed
    assert "f00d" not in (out / "_meta/ingest.json").read_text()


def test_captions_past_a_limit_are_refused_before_they_are_read(tmp_path, out):
    folder = write_folder(tmp_path / "large", {"a.jpg": b"x", "a.txt": b"", "c.csv": b""})
    os.truncate(folder / "a.txt", 2_000_000_000)
    os.truncate(folder / "c.csv", 4_000_000_001)
    shared_by_many = pyarrow.DictionaryArray.from_arrays([0] * 100, ["x" * 16_000_001])
    table = pyarrow.table({"file": ["a.jpg"] * 100, "text": shared_by_many})
    pyarrow.parquet.write_table(table, folder / "c.parquet", store_schema=False)
    work = """
        for captions in (), *sys.argv[3:]:
            try:
                ingest_images(*sys.argv[1:3], captions=captions)
            except ValueError as error:
                print("limit" in str(error))
    """
    setup = "import pyarrow.parquet; from pipeline.tools.ingest.sharding import ingest_images"
    files = folder / "c.csv", folder / "c.parquet"
    assert run_capped(setup, work, 1300, folder, out, *files) == ["True"] * 3


@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA]
)
def test_a_zip_gives_the_bytes_of_its_folder(photos, out, tmp_path, compression):
    ingest_images(photos, out, shard_size=3)
    ingest_images(write_zip(tmp_path / "z.zip", FILES, compression), tmp_path / "z", shard_size=3)
    assert shard_bytes(tmp_path / "z") == shard_bytes(out)


def test_remote_folders_and_zips_give_the_same_bytes(photos, out, tmp_path, s3):
    storage = Storage()
    for name, data in FILES.items():
        storage.put(f"{s3}/photos/{name}", data)
    storage.put(f"{s3}/photos.zip", write_zip(tmp_path / "z.zip", FILES).read_bytes())
    ingest_images(photos, out)
    for source in ("photos", "photos.zip"):
        ingest_images(f"{s3}/{source}", f"{s3}/from-{source}")
        assert storage.read(f"{s3}/from-{source}/00000.tar") == (out / "00000.tar").read_bytes()
        assert ingest_images(f"{s3}/{source}", f"{s3}/from-{source}").shards_written == 0


def test_a_remote_zip_takes_one_request_for_each_image(out, tmp_path, s3, proxy, monkeypatch):
    files = {f"{number}.jpg": random.Random(number).randbytes(50_000) for number in range(40)}
    Storage().put(f"{s3}/z.zip", write_zip(tmp_path / "z.zip", files).read_bytes())
    monkeypatch.setitem(fsspec.config.conf, "s3", proxy.options["input"])
    ingest_images(f"{s3}/z.zip", out)
    assert [sample.fields["jpg"] for sample in samples_in(out)] == [files[n] for n in sorted(files)]
    assert 40 < len(proxy.requests) <= 45


def test_a_caption_file_may_lie_inside_the_zip_and_name_files_without_extensions(tmp_path, out):
    files = {"0_123": FILES["a.png"], "LICENSE": b"text", "cc.tsv": b"title\tfilepath\nhi\t0_123"}
    result = ingest_images(write_zip(tmp_path / "z.zip", files), out, captions=["cc.tsv"])
    assert [list(sample.fields) for sample in samples_in(out)] == [["png", "txt", "json"]]
    assert result.lists["ignored"] == ["LICENSE"]


def test_heic_and_jpeg_xl_are_copied_like_any_image(tmp_path, out):
    files = {"a.HEIC": b"heic", "b.jxl": b"jxl", "c.csv": b"a.HEIC,one\nb.jxl,two"}
    ingest_images(write_folder(tmp_path / "phone", files), out, captions="c.csv")
    assert captions_in(out) == {"a.HEIC": ["one"], "b.jxl": ["two"]}
    first, second = samples_in(out)
    assert (first.fields["heic"], second.fields["jxl"]) == (b"heic", b"jxl")


def test_an_output_that_began_without_heic_takes_it_only_when_overwritten(photos, out):
    ingest_images(photos, out)
    (photos / "0.heic").write_bytes(b"heic")
    record = json.loads((out / "_meta/ingest.json").read_text())
    record["ignored"].append("0.heic")  # as release 0.1.0 lists it
    (out / "_meta/ingest.json").write_text(json.dumps(record))
    for _ in range(2):
        assert ingest_images(photos, out).shards_written == 0
    assert ingest_images(photos, out, overwrite=True).samples == 5
    assert ingest_images(photos, out).shards_written == 0


@pytest.mark.parametrize("record", ["[]", '{"format": 2}', '{"format": 1, "shards": 7}', "{"])
def test_a_damaged_record_is_named(photos, out, record):
    write_folder(out, {"_meta/ingest.json": record.encode()})
    with pytest.raises(UsageError, match="is damaged"):
        ingest_images(photos, out)


def test_odd_names_are_kept_as_text_and_never_become_keys(tmp_path, out):
    names = ["../../up.jpg", "/etc/root.jpg", "line\nbreak.jpg"]
    ingest_images(write_zip(tmp_path / "z.zip", dict.fromkeys(names, b"x")), out)
    assert list(captions_in(out)) == names
    latin = write_folder(tmp_path / "latin", {os.fsdecode(b"caf\xe9.jpg"): b"x"})
    (latin / "broken.jpg").symlink_to("nowhere")
    assert ingest_images(latin, out, overwrite=True).lists["missing"] == ["broken.jpg"]
    assert [os.fsencode(name) for name in captions_in(out)] == [b"caf\xe9.jpg"]


def test_an_interrupted_run_is_finished_by_the_next(photos, out, tmp_path):
    def interrupt(done, total, note):
        if note == "4 of 4 images":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ingest_images(photos, out, shard_size=2, progress=interrupt)
    assert list(shard_bytes(out)) == ["00000.tar"]
    assert ingest_images(photos, out, shard_size=2).shards_written == 1
    assert ingest_images(photos, out, shard_size=2).shards_written == 0
    ingest_images(photos, tmp_path / "clean", shard_size=2)
    assert shard_bytes(out) == shard_bytes(tmp_path / "clean")


def test_other_input_needs_overwrite_which_leaves_no_old_shard(photos, out):
    ingest_images(photos, out, shard_size=1)
    before = shard_bytes(out)
    (photos / "a.txt").write_text("edited")
    with pytest.raises(UsageError, match="--overwrite"):
        ingest_images(photos, out, shard_size=1)
    assert shard_bytes(out) == before
    ingest_images(photos, out, overwrite=True)
    assert (list(shard_bytes(out)), len(samples_in(out))) == (["00000.tar"], 4)


@pytest.mark.parametrize("name", ["00000.tar", "00009.tar", "old/part.TGZ"])
@pytest.mark.parametrize("was_ingested", [False, True])
def test_other_peoples_tars_are_never_touched(photos, out, name, was_ingested):
    if was_ingested:
        ingest_images(photos, out)
    theirs = write_tar(out / name, {"x.txt": b"theirs"}).read_bytes()
    with pytest.raises(UsageError, match=f"holds {name}"):
        ingest_images(photos, out, shard_size=1, overwrite=True)
    assert (out / name).read_bytes() == theirs


def test_an_output_among_the_images_is_not_read_back(photos):
    first, second = (ingest_images(photos, photos / "shards") for _ in range(2))
    assert (second.lists, second.shards_written) == (first.lists, 0)


def test_an_image_that_changes_meanwhile_stops_the_run(photos, out):
    with pytest.raises(ReplacedError, match=r"c\.jpg changed"):
        ingest_images(photos, out, progress=lambda *_: (photos / "b/c.jpg").write_bytes(b"new"))
    assert not shard_bytes(out)


@pytest.mark.parametrize(
    ("source", "captions", "cause"),
    [
        ("absent", [], "empty or absent"),
        ("texts", [], "holds no images"),
        ("cut.zip", [], "not a whole zip"),
        ("flipped.zip", [], r"Cannot read a\.jpg.*CRC"),
        ("photos", ["absent.csv"], "is not a file"),
        ("photos", ["texts/other.tsv"], "names none of the images"),
    ],
)
def test_a_bad_input_gets_its_cause(photos, out, tmp_path, source, captions, cause):
    whole = write_zip(tmp_path / "z.zip", {"a.jpg": b"pixels"}, zipfile.ZIP_STORED).read_bytes()
    damaged = {"cut.zip": whole[:-30], "flipped.zip": whole.replace(b"pixels", b"pixeLs")}
    write_folder(tmp_path, {**damaged, "texts/other.tsv": b"z.jpg\tzebra"})
    with pytest.raises(UsageError, match=cause):
        ingest_images(tmp_path / source, out, captions=[str(tmp_path / c) for c in captions])
    assert not shard_bytes(out)


def test_an_output_that_cannot_be_written_is_a_usage_error(photos):
    for output in ("a.jpg", "a.jpg/shards"):
        with pytest.raises(UsageError, match=r"a\.jpg"):
            ingest_images(photos, photos / output)


def test_a_full_scratch_disk_gets_a_message(photos, out):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    environment = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = shardtok("ingest", photos, "--output", out, env=environment, preexec_fn=limit_files)
    assert (done.returncode, shard_bytes(out)) == (1, {})
    assert done.stderr.startswith("error: Cannot hold a shard") and "TMPDIR" in done.stderr


def test_a_shard_is_never_held_in_memory_and_a_huge_file_is_left_out(tmp_path, out):
    folder = write_folder(tmp_path / "large", {f"{number}.bmp": b"" for number in range(41)})
    for number in range(41):
        os.truncate(folder / f"{number}.bmp", 7_000_000 if number else 256_000_001)
    printed = run_capped(
        "from pipeline.tools.ingest.sharding import ingest_images",
        "done = ingest_images(*sys.argv[1:]); print(done.samples, *done.lists['too_large'])",
        200,
        folder,
        out,
    )
    assert printed == ["40", "0.bmp"]
    (out / "00000.tar").unlink()
