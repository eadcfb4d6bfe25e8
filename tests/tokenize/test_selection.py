"""`--where`, `--keep`, `--omit` and `--filter` in `run`."""

import hashlib
import json

import numpy as np
import pandas
import pytest

from pipeline.errors import UsageError
from pipeline.images.decode import OpenImage
from tests.support.corpus import image_bytes, read_tar, write_tar
from tests.support.tables import keys_in, table_rows, write_list

pytestmark = pytest.mark.usefixtures("own_cache")


def test_a_filtered_sample_is_never_decoded(job, out, monkeypatch):
    decoded, decode = [], OpenImage.decode
    monkeypatch.setattr(OpenImage, "decode", lambda self: decoded.append(1) or decode(self))
    summary = job(where="json.index >= 4 and width > 128")
    assert keys_in(out) == [f"{shard:03d}0005" for shard in range(4)]
    assert (len(decoded), summary.reasons("filtered")) == (4, {"where": 20})


def test_lists_name_keys_in_one_shard_or_in_all_and_say_what_matched_nothing(job, tmp_path, out):
    for name in "ab":
        write_tar(tmp_path / f"in/{name}.tar", {f"{n}.jpg": image_bytes(n) for n in range(3)})
    keep = write_list(tmp_path / "keep.txt", "0", "b.tar:1", "2", "a.tar:9", "", "2")
    summary = job(input=tmp_path / "in", keep=keep, omit=write_list(tmp_path / "o", "a.tar:2"))
    written = [(row["shard"], row["key"]) for row in table_rows(out, "status = 'written'")]
    assert written == [("a.tar", "0"), ("b.tar", "0"), ("b.tar", "1"), ("b.tar", "2")]
    assert summary.reasons("filtered") == {"keep": 1, "omit": 1}
    assert summary.as_json()["unmatched"] == {
        "keep": {"count": 1, "examples": ["a.tar:9"]},
        "omit": {"count": 0, "examples": []},
    }


SAVED = {
    "plain.txt": lambda path: path.write_bytes(b"0000001\n0010002"),
    "notepad.txt": lambda path: path.write_bytes("0000001 \r\n0010002\r\n".encode("utf-16")),
    "bom.txt": lambda path: path.write_bytes("0000001\r\n\r\n0010002\r\n".encode("utf-8-sig")),
    "bare.csv": lambda path: path.write_text("0000001\n0010002\n"),
    "excel.csv": lambda path: path.write_bytes(
        "Key;why\r\n0000001;a\r\n0010002;b".encode("utf-8-sig")
    ),
    "pandas.csv": lambda path: pandas.DataFrame({"key": ["0000001", "0010002"]}).to_csv(path),
    "one.parquet": lambda path: pandas.DataFrame({"id": ["0000001", "0010002"]}).to_parquet(path),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_list_as_people_save_it(job, tmp_path, out, name):
    SAVED[name](tmp_path / name)
    assert job(keep=tmp_path / name).unmatched["keep"]["count"] == 0
    assert keys_in(out) == ["0000001", "0010002"]


def test_a_list_of_hashes_or_of_datacomp_uids(job, tmp_path, out):
    uids = [hashlib.md5(bytes(n)).hexdigest() for n in range(5)]
    members = {}
    for n, uid in enumerate(uids[:4]):
        members |= {f"{n}.jpg": image_bytes(n), f"{n}.json": json.dumps({"uid": uid}).encode()}
    shard = write_tar(tmp_path / "in/a.tar", members)
    subset = np.array([(int(u[:16], 16), int(u[16:], 16)) for u in uids[2:]], "u8,u8")
    np.save(tmp_path / "subset.npy", np.sort(subset))
    summary = job(input=shard, keep=tmp_path / "subset.npy")
    assert (keys_in(out), summary.unmatched["keep"]["examples"]) == (["2", "3"], [uids[4]])
    np.save(tmp_path / "unsorted.npy", np.sort(subset)[::-1])
    with pytest.raises(UsageError, match="is not sorted"):
        job(input=shard, output=tmp_path / "2", keep=tmp_path / "unsorted.npy")
    hashes = write_list(tmp_path / "h", hashlib.sha256(image_bytes(1)).hexdigest().upper())
    job(input=shard, output=tmp_path / "3", omit=hashes, by="sha256")
    assert keys_in(tmp_path / "3") == ["0", "2", "3"]


def test_the_recipe_has_a_lists_entries_and_not_its_path(job, tmp_path):
    job(keep=write_list(tmp_path / "a.txt", "0000001", "0010002"))
    assert job(keep=write_list(tmp_path / "b.txt", "0010002", "0000001")).shards["processed"] == 0
    with pytest.raises(UsageError, match="pass the same --keep as before"):
        job(keep=write_list(tmp_path / "a.txt", "0000001"))


def test_the_users_function_gives_the_reason(job, out):
    summary = job(filter="tests.support.tables:short_index")
    assert summary.reasons("filtered") == {"late": 4}
    assert "0000005.txt" not in read_tar(out / "00000.tar")


def test_a_function_that_raises_fails_the_shard_and_says_so(job):
    failure = job(filter="tests.support.tables:broken_filter").failed[0]
    assert failure["reason"] == "filter_error"
    assert "0000000" in failure["detail"] and "KeyError" in failure["detail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "json.indx > 1"}, r"json\.indx, which none .* nearest names are json\.index"),
        ({"where": "clip_score > 0.3"}, "shardtok select"),
        ({"keep": "absent.txt"}, "is not a file"),
        ({"by": "txt"}, "has no effect"),
        ({"filter": "tests.support.tables:absent"}, "cannot be imported"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(job, out, options, message):
    with pytest.raises(UsageError, match=message):
        job(**options)
    assert not out.exists()
