import functools
import http.server
import random

import aiohttp
import fsspec
import pytest

from pipeline.errors import RefusedError, ReplacedError, StorageError
from pipeline.storage import Storage

DATA = random.Random(0).randbytes(3_000_000)

storage = Storage(patience=20)


@pytest.fixture
def url(web):
    web.files["a b.tar"] = DATA
    return f"{web.url}/a b.tar?signature=f00d"


def test_a_plain_web_server_can_be_read(tmp_path, serve):
    class Folder(http.server.SimpleHTTPRequestHandler):
        __init__ = functools.partialmethod(
            http.server.SimpleHTTPRequestHandler.__init__, directory=tmp_path
        )

    (tmp_path / "a.tar").write_bytes(DATA)
    url = serve(Folder).url
    with storage.open(storage.stat(f"{url}/a.tar?signature=x")) as stream:
        assert stream.read(5) == DATA[:5]
        stream.seek(2_000_000)
        assert stream.read() == DATA[2_000_000:]
    assert storage.stat(f"{url}/b.tar") is None
    assert list(storage.list(url)) == ["a.tar"]


def test_a_server_that_names_no_size_can_be_read(web, url):
    web.names_sizes = web.serves_ranges = False
    assert storage.open(url).read() == DATA
    assert storage.read_range(storage.stat(url), 2_999_990, 100) == DATA[-10:]


def test_a_link_that_always_breaks_early_is_resumed_at_its_offset(web, url):
    web.cut_after = 700_000
    assert storage.open(url).read() == DATA
    starts = [start for start, _ in web.ranges]
    assert starts == sorted(starts) and starts[-1] > 2_000_000


def test_a_slow_reply_outlasts_aiohttps_limit(web, url, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.1))
    fsspec.get_filesystem_class("http").clear_instance_cache()
    web.serves_ranges, web.pause = False, 0.01
    assert Storage(patience=0).open(url).read() == Storage(patience=0).read(url) == DATA
    assert len(web.ranges) == 2


def test_a_silent_server_is_given_up(web, url, monkeypatch):
    monkeypatch.setattr("pipeline.storage.web.SILENCE_SECONDS", 0.2)
    web.pause = 2
    with pytest.raises(StorageError, match="Timeout"):
        Storage(patience=0).open(url).read()


def test_a_long_read_outlasts_its_signature(web, url):
    web.files["a b.tar"] = DATA * 8
    with storage.open(url) as stream:
        start = stream.read(2_000_000)
        web.status = 403
        assert start + stream.read() == DATA * 8
    with pytest.raises(RefusedError, match="403") as caught:
        storage.open(url)
    assert "f00d" not in str(caught.value)


@pytest.mark.parametrize("other", [DATA[::-1], b"short"], ids=["as long", "shorter"])
def test_two_versions_are_never_mixed(web, url, other):
    with storage.open_seekable(storage.stat(url)) as file:
        assert file.read(10) == DATA[:10]
        web.files["a b.tar"] = other
        with pytest.raises(ReplacedError):
            file.read(10)
