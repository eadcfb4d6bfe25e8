import functools
import http.server
import io
import os
import threading

import pytest

from pipeline.errors import NotFoundError, RefusedError, ReplacedError, StorageError, UsageError
from pipeline.storage import Storage, below, normalize, parent, redact
from pipeline.storage.s3 import PART_BYTES
from tests.support.commands import free_ports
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


def test_a_plain_web_server_can_be_read(tmp_path):
    data = os.urandom(3_000_000)
    (tmp_path / "a.tar").write_bytes(data)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with storage.open(storage.stat(f"{url}/a.tar?signature=x")) as stream:
            assert stream.read(5) == data[:5]
            stream.seek(2_000_000)
            assert stream.read() == data[2_000_000:]
        assert storage.stat(f"{url}/b.tar") is None
        server.shutdown()


def test_links_are_followed_but_not_in_circles(tmp_path):
    storage.put(f"{tmp_path}/real/a.tar", b"a")
    (tmp_path / "top").mkdir()
    (tmp_path / "top/linked").symlink_to(tmp_path / "real")
    (tmp_path / "top/loop").symlink_to(tmp_path / "top")
    (tmp_path / "top/broken.tar").symlink_to(tmp_path / "gone")
    assert list(storage.list(f"{tmp_path}/top")) == ["broken.tar", "linked/a.tar"]


def test_an_error_holds_no_secret():
    url = f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}/a.tar?X-Amz-Signature=f00d"
    with pytest.raises(StorageError, match=r"cannot read http://127.0.0.1:\d+/a.tar") as caught:
        Storage(patience=0).stat(url)
    assert "hunter2" not in str(caught.value)
    assert "f00d" not in str(caught.value)


def test_urls_have_one_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert normalize("a/../b/") == normalize(f"file://{tmp_path}/b") == f"{tmp_path}/b"
    assert normalize("s3a://bucket/a/") == "s3://bucket/a"
    assert parent("s3://bucket/a") == "s3://bucket"
    assert below("s3://bucket/a", "s3://bucket/ab/c") is None
    assert below("s3://", "s3://bucket/c") == "bucket/c"
    assert redact("hf://org@main/a and ftp://u:p@host/a") == "hf://org@main/a and ftp://host/a"
    with pytest.raises(UsageError, match="run a shell"):
        normalize("pipe:curl example")
