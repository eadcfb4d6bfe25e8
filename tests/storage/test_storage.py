import io
import os
import tempfile
from dataclasses import replace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pipeline.errors import NotFoundError, RefusedError, ReplacedError, StorageError, UsageError
from pipeline.storage import Storage
from pipeline.storage.s3 import PART_BYTES
from tests.support.s3 import client

storage = Storage()


@pytest.fixture(params=["disk", "s3", "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3") + "/folder"
    return str(tmp_path) if request.param == "disk" else f"memory://{tmp_path.name}"


def test_a_listing_and_a_look_agree_on_versions(folder):
    names = ["a b/é#%41+[1].tar", "a.tar", "deep/er/b.tar"]
    written = {name: storage.put(f"{folder}/{name}", name.encode()) for name in names}
    storage.put(f"{folder}-beside/c.tar", b"c")
    assert storage.list(folder) == written
    assert [storage.read(entry.url).decode() for entry in written.values()] == names
    assert [storage.open(entry).read().decode() for entry in written.values()] == names
    assert storage.stat(f"{folder}/deep") is None


def test_absent_things_are_told_apart_from_faults(folder):
    assert storage.list(f"{folder}/nothing") == {}
    assert storage.stat(f"{folder}/nothing") is None
    storage.remove(f"{folder}/nothing")
    with pytest.raises(NotFoundError, match="nothing"):
        storage.read(f"{folder}/nothing")


def test_only_the_first_exclusive_create_wins(folder):
    assert storage.create(f"{folder}/leases/1", b"first")
    assert storage.honours_exclusive_create(f"{folder}/leases/1", b"first")
    assert not storage.create(f"{folder}/leases/1", b"second")
    assert storage.read(f"{folder}/leases/1") == b"first"


@pytest.mark.parametrize("size", [10, PART_BYTES + 10])
def test_a_put_that_its_guard_stops_leaves_nothing(folder, size):
    def refuse():
        raise RefusedError("stop")

    with pytest.raises(RefusedError):
        storage.put(f"{folder}/a.tar", io.BytesIO(bytes(size)), refuse)
    assert storage.list(folder) == {}


def test_a_file_of_several_parts_comes_back_whole(s3, s3_endpoint):
    data = os.urandom(2 * PART_BYTES + 5)
    entry = storage.put(f"{s3}/large.tar", io.BytesIO(data))
    assert storage.list(s3) == {"large.tar": entry}
    with storage.open(entry) as stream:
        assert stream.read() == data
        stream.seek(-7, io.SEEK_END)
        assert stream.read() == data[-7:]
    assert not client(s3_endpoint).list_multipart_uploads(Bucket=s3[5:]).get("Uploads")


def test_a_pinned_read_refuses_another_version(folder):
    old = storage.put(f"{folder}/a.tar", b"old")
    storage.put(f"{folder}/a.tar", b"newer")
    with pytest.raises(ReplacedError):
        storage.open(old)


def test_an_object_replaced_during_a_read_is_never_mixed(s3):
    with storage.open(storage.put(f"{s3}/a.tar", b"a" * 3_000_000)) as stream:
        assert stream.read(10) == b"a" * 10
        storage.put(f"{s3}/a.tar", b"b" * 3_000_000)
        with pytest.raises(ReplacedError):
            stream.read()


def test_links_are_followed_but_not_in_circles(tmp_path):
    storage.put(f"{tmp_path}/real/a.tar", b"a")
    (tmp_path / "top").mkdir()
    (tmp_path / "top/linked").symlink_to(tmp_path / "real")
    (tmp_path / "top/loop").symlink_to(tmp_path / "top")
    (tmp_path / "top/broken.tar").symlink_to(tmp_path / "gone")
    assert list(storage.list(f"{tmp_path}/top")) == ["broken.tar", "linked/a.tar"]


def test_a_file_moves_with_its_version(folder):
    old = storage.put(f"{folder}/a b/é+%41.tar", b"finished work")
    storage.put(f"{folder}/_meta/trash/1/a.tar", b"older")
    new = storage.move(old, f"{folder}/_meta/trash/1/a.tar")
    assert storage.list(folder) == {"_meta/trash/1/a.tar": new}
    assert storage.read(new.url) == b"finished work"
    assert storage.move(new, new.url) == new
    if not folder.startswith("memory"):
        assert storage.move(new, old.url) == old


def test_a_move_that_cannot_be_made_changes_nothing(folder):
    def refuse():
        raise RefusedError("stop")

    old = storage.put(f"{folder}/a.tar", b"old")
    new = storage.put(f"{folder}/a.tar", b"newer")
    with pytest.raises(ReplacedError):
        storage.move(old, f"{folder}/b.tar")
    with pytest.raises(RefusedError, match="stop"):
        storage.move(new, f"{folder}/b.tar", refuse)
    with pytest.raises(UsageError, match="another store"):
        storage.move(new, "other://b.tar")
    with pytest.raises(NotFoundError):
        storage.move(replace(new, url=f"{folder}/absent.tar"), new.url)
    assert storage.list(folder) == {"a.tar": new}


def test_a_link_is_moved_as_its_file_and_never_onto_itself(tmp_path):
    real = storage.put(f"{tmp_path}/real.tar", b"a")
    (tmp_path / "link.tar").symlink_to("real.tar")
    link = storage.stat(f"{tmp_path}/link.tar")
    with pytest.raises(StorageError, match="same file"):
        storage.move(link, real.url)
    moved = storage.move(link, f"{tmp_path}/trash/link.tar")
    assert storage.list(tmp_path) == {"real.tar": real, "trash/link.tar": moved}
    assert (moved.version, storage.read(moved.url)) == (link.version, b"a")


def test_a_file_moves_to_another_disk_with_its_version(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        if os.stat(other).st_dev == tmp_path.stat().st_dev:
            pytest.skip("there is only one disk")
        old = storage.put(f"{tmp_path}/a.tar", b"a")
        assert storage.move(old, f"{other}/a.tar").version == old.version
        assert (storage.read(f"{other}/a.tar"), storage.list(tmp_path)) == (b"a", {})


def test_a_store_that_takes_the_depth_only_by_keyword_or_ignores_it_is_listed_right():
    class Cloud(MemoryFileSystem):
        """As gcsfs and adlfs."""

        protocol = "cloud"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("cloud://"))

        def find(self, path, withdirs=False, detail=False, **ignored):
            assert withdirs is False
            return super().find(path, detail=detail)

    fsspec.register_implementation("cloud", Cloud, clobber=True)
    for name in ("a.tar", "deep/b.tar"):
        storage.put(f"cloud://depth/{name}", b"x")
    assert list(storage.list("cloud://depth")) == ["a.tar", "deep/b.tar"]
    assert list(storage.list("cloud://depth", deep=False)) == ["a.tar"]
