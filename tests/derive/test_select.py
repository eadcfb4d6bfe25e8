import io
import json
import shutil

import pandas
import pytest
from PIL import Image

import pipeline
from pipeline.errors import UsageError
from tests.support.clip import photograph
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, read_tar, sample_members, shard_bytes, write_tar
from tests.support.tables import edit_tar, keys_in, members_in, table_rows, write_list

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def select(out, tmp_path):
    def run(name="few", source=out, **options):
        result = pipeline.select(source, to=tmp_path / name, executor="inline", **options)
        assert result.exit_status == 0, result.failed
        return result

    return run


def test_it_equals_the_same_selection_in_run_and_needs_no_inputs(
    job, corpus, select, clean, tmp_path
):
    options = {
        "where": "json.index > 0 and width < 200",
        "omit": write_list(tmp_path / "o", "0010002"),
    }
    job()
    wanted = clean(**options)
    shutil.rmtree(corpus)
    result = select(**options)
    assert shard_bytes(tmp_path / "few") == wanted
    assert result.samples == {"written": 11, "skipped": 0, "filtered": 13, "removed": 0}
    assert (result.run["images"], select(**options).shards["processed"]) == (0, 0)
    assert len(table_rows(tmp_path / "few", "status = 'filtered' AND phash IS NOT NULL")) == 13


def test_every_command_takes_the_result(job, select, tmp_path):
    job()
    select(where="json.index < 3")
    few = tmp_path / "few"
    assert select("fewer", source=few, where="width > 128").samples["written"] == 8
    assert len(list(pipeline.TokenDataset(few))) == 12
    html = tmp_path / "report.html"
    for command in (["status"], ["verify"], ["show", "0010002"], ["report", "--html", html]):
        done = shardtok_here(command[0], few, *command[1:])
        assert done.returncode == 0, done.stderr


def test_the_ids_of_a_selection_of_a_selection_can_be_recomputed(
    corpus, tiny_model, out, select, tmp_path
):
    pipeline.run(pipeline.Job(input=corpus, output=out, model=tiny_model, executor="inline"))
    select(where="json.index < 3")
    select("fewer", source=tmp_path / "few", where="width > 128")
    done = shardtok_here("verify", tmp_path / "fewer", "--recompute", 4, "--json")
    assert done.json["recompute"]["identical_samples"] == 4


TABLE = pandas.DataFrame(
    {"key": ["0000001", "0030005", "none"], "txt": ["007", 'é, "b"', "c"], "n": [1, 2, 3]}
)
WRITERS = {
    "j.parquet": TABLE.to_parquet,
    "j.csv": TABLE.to_csv,
    "j.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_join_replaces_captions_and_adds_to_json(job, out, select, tmp_path, name):
    job()
    WRITERS[name](tmp_path / name)
    result = select(join=tmp_path / name)
    old, new = members_in(out), members_in(tmp_path / "few")
    assert {name: data for name, data in new.items() if old[name] != data} == {
        "0000001.txt": b"007",
        "0000001.json": json.dumps({"index": 1, "n": 1}).encode(),
        "0030005.txt": 'é, "b"'.encode(),
        "0030005.json": json.dumps({"index": 5, "n": 2}).encode(),
    }
    assert result.unmatched == {"join": {"count": 1, "examples": ["none"]}}
    select("joined", join=tmp_path / name, where="json.n == 2")
    assert keys_in(tmp_path / "joined") == ["0030005"]


def test_a_join_with_two_rows_for_a_sample_is_refused(job, select, tmp_path):
    job()
    with pytest.raises(UsageError, match="several rows for 'a'"):
        select(join=write_list(tmp_path / "j.csv", "key,txt", "a,1", "a,2"))


def test_after_a_top_up_and_a_longer_join_a_rerun_equals_a_fresh_select(
    job, corpus, select, tmp_path
):
    edit_tar(corpus / "00002.tar", {"0020000.jpg": read_tar(corpus / "00003.tar")["0030000.jpg"]})
    join = write_list(tmp_path / "j.csv", "key,txt", "0000001,one")
    options = {"dedup": "image", "join": join}
    job()
    assert select(**options).filtered_by_reason == {"duplicate": 1}
    assert "0030000" not in keys_in(tmp_path / "few")
    # It sorts before the shard that has its image, which then loses that sample.
    write_tar(corpus / "00000a.tar", {"new.jpg": read_tar(corpus / "00001.tar")["0010003.jpg"]})
    job()
    assert select(**options).shards["processed"] == 2
    write_list(join, "key,txt", "0000001,one", "new,two")
    select(**options)
    select("fresh", **options)
    assert shard_bytes(tmp_path / "few") == shard_bytes(tmp_path / "fresh")
    assert members_in(tmp_path / "few")["new.txt"] == b"two"
    assert "0010003" not in keys_in(tmp_path / "few")


def test_of_duplicates_the_first_that_passes_the_other_rules_stays(job, tmp_path, select):
    members = {}
    for key, caption in {"a": b"no", "b": b"yes", "c": b"yes", "d": b"other"}.items():
        members |= {f"{key}.jpg": image_bytes(key == "d"), f"{key}.txt": caption}
    job(input=write_tar(tmp_path / "in/s.tar", members))
    select("images", dedup="image", where="txt != 'no'")
    select("captions", dedup="txt")
    assert keys_in(tmp_path / "images") == ["b", "d"]
    assert keys_in(tmp_path / "captions") == ["a", "b", "d"]


def test_similar_finds_recompressed_copies_and_no_flat_images(job, tmp_path, select):
    def saved(image, **options):
        image.save(file := io.BytesIO(), "JPEG", **options)
        return file.getvalue()

    astronaut, coffee = (Image.open(photograph(name)) for name in ("astronaut.png", "coffee.png"))
    images = [astronaut, coffee, astronaut.resize((astronaut.width // 2, astronaut.height // 2))]
    images += [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue")]
    members = {f"{n}.jpg": saved(image, quality=95 - 10 * n) for n, image in enumerate(images)}
    job(input=write_tar(tmp_path / "in/s.tar", members), view="square:32")
    select(dedup="similar")
    assert keys_in(tmp_path / "few") == ["0", "1", "3", "4"]


def test_a_hold_out_splits_by_image_and_a_top_up_moves_no_sample(
    job, corpus, out, select, tmp_path
):
    def sides():
        job()
        for split in ("train", "val"):
            select(split, holdout=0.3, split=split)
        return set(keys_in(tmp_path / "train")), set(keys_in(tmp_path / "val"))

    train, val = sides()
    assert not train & val and train | val == set(keys_in(out)) and 3 <= len(val) <= 12
    copies = {f"copy{n}": data for n, data in members_in(corpus).items() if n.endswith("jpg")}
    write_tar(corpus / "more.tar", copies | sample_members(9, 6))
    more_train, more_val = sides()
    for before, after in (train, more_train), (val, more_val):
        assert before | {f"copy{key}" for key in before} <= after


def test_a_selection_without_hashes_is_not_split_or_deduplicated_by_them(
    job, out, select, tmp_path
):
    job()
    (out / "00001.parquet").unlink()
    select(where="width > 0")
    for options in ({"dedup": "image"}, {"holdout": 0.5, "split": "val"}):
        with pytest.raises(UsageError, match=r"00001\.tar\. .*--add-tables` on its source"):
            select("fewer", source=tmp_path / "few", **options)
    job(add_tables=True)
    select(where="width > 0")
    assert select("fewer", source=tmp_path / "few", dedup="image").samples["written"] == 24


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--holdout", 0.1], "--holdout and --split go together"),
        (["--dedup", "json.idnex"], "--dedup names json.idnex"),
        (["--where", "clip_score > 0"], "without --clip"),
    ],
)
def test_a_mistake_is_refused(job, out, tmp_path, flags, message):
    job()
    done = shardtok_here("select", out, "--to", tmp_path / "few", *flags)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
