"""hf:// URLs, through the real client."""

import hashlib

import pytest

from pipeline.errors import NotFoundError, RefusedError, ReplacedError
from pipeline.storage import Entry, Storage

SET = "hf://datasets/org/set"


@pytest.fixture
def storage(hub):
    hub.first = hub.commit({"a.tar": b"a" * 3_000_000, "data/b 1.tar": b"b", "data/c/d.tar": b"d"})
    return Storage(hub.options, 20)


def test_a_listing_and_a_look_agree_and_neither_goes_stale(hub, storage):
    entry = Entry(f"{SET}/data/b 1.tar", 1, f"1-{hashlib.sha1(b'b').hexdigest()}")
    assert list(storage.list(SET)) == ["a.tar", "data/b 1.tar", "data/c/d.tar"]
    assert storage.list(f"{SET}/data", deep=False) == {"b 1.tar": entry}
    assert storage.stat(entry.url) == entry
    assert storage.read(entry.url) == b"b"
    hub.commit({"data/b 1.tar": b"B"})
    assert storage.list(f"{SET}/data")["b 1.tar"] == storage.stat(entry.url) != entry
    assert storage.read(entry.url) == b"B"
    assert storage.stat(f"{SET}@{hub.first}/data/b 1.tar").version == entry.version


def test_absent_things_are_told_apart_from_faults(storage):
    assert storage.list(f"{SET}/nothing") == {}
    assert [storage.stat(url) for url in (SET, f"{SET}/data", f"{SET}/nothing")] == [None] * 3
    with pytest.raises(NotFoundError):
        storage.open(f"{SET}/nothing")
    with pytest.raises(NotFoundError):
        storage.list("hf://datasets/org/other")


def test_a_read_stays_at_its_commit_while_the_branch_moves(hub, storage):
    stream, entry = storage.open_current(f"{SET}/a.tar")
    start = stream.read(10)
    hub.commit({"a.tar": b"b" * 3_000_000})
    assert start + stream.read() == b"a" * 3_000_000
    with pytest.raises(ReplacedError):
        storage.open(entry)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("where", ["/api/", "/resolve/"])
def test_denied_access_is_no_outage(hub, storage, status, where):
    waits = []
    hub.rule = lambda path: status if where in path else None
    with pytest.raises(RefusedError, match=str(status)):
        Storage(hub.options, 20, waits.append).open(f"{SET}/a.tar").read()
    assert not any(waits)


def test_a_503_passes(hub, storage):
    faults = [503, None, 503, 429]
    hub.rule = lambda path: faults.pop() if faults else None
    assert (len(storage.list(SET)), faults) == (3, [])


def test_a_mirror_that_ignores_ranges_is_refused(hub, storage):
    hub.serves_ranges = False
    with pytest.raises(RefusedError, match="whole file"):
        storage.read_range(storage.stat(f"{SET}/a.tar"), 5, 10)
