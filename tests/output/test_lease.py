import threading
from types import SimpleNamespace

import pytest

from pipeline.errors import UsageError
from pipeline.output import lease
from pipeline.output.layout import Output
from pipeline.storage import Storage


def test_a_store_that_lets_a_file_be_created_twice_is_refused(s3, monkeypatch):
    monkeypatch.setattr("pipeline.storage.s3.S3.create", lambda _, *file: Storage().put(*file))
    with pytest.raises(UsageError, match="If-None-Match"), lease.hold_lease(Output.at(s3)):
        pytest.fail("the lease was taken")
    assert not Storage().list(s3)


def test_a_long_run_rewrites_its_lease_less_often_but_within_the_watch(tmp_path, monkeypatch):
    pauses = []

    def wait(seconds):
        pauses.append(seconds)
        return len(pauses) > 4

    def event():
        return SimpleNamespace(wait=wait, set=lambda: None)

    monkeypatch.setattr(lease, "threading", SimpleNamespace(Event=event, Thread=threading.Thread))
    monkeypatch.setattr(lease, "QUICK_BEATS", 2)
    with lease.hold_lease(Output.at(str(tmp_path))):
        pass
    assert pauses == [3, 3, 10, 10, 10]
    assert 3 * max(pauses) <= lease.WATCH_SECONDS
