import json
from contextlib import closing, suppress
from itertools import count

import pytest

from pipeline.errors import LeaseError, ShardError
from pipeline.output.kinds import KINDS
from pipeline.output.spool import Spool
from pipeline.output.writer import OutputWriter
from tests.support.operating import snapshot


def lease_lost_after(changes):
    asked = count()

    def guard():
        if next(asked) >= changes:
            raise LeaseError("lost")

    return guard


@pytest.mark.parametrize("changes", range(8))
def test_wherever_a_withdrawal_stops_nothing_points_to_a_missing_file(look, folder, changes):
    state = look()
    with suppress(LeaseError):
        OutputWriter(state.output, lease_lost_after(changes)).withdraw(state, ["a.tar"])
    indexed = [row["url"] for row in json.loads((folder / "index.json").read_text())["shardlist"]]
    has_receipt = any(folder.glob("_meta/receipts/a.tar.*"))
    assert ("a.tar" in indexed) <= has_receipt <= (folder / "a.tar").exists()
    assert "part/b.tar" in indexed
    if changes == 7:
        assert not (folder / "a.tar").exists()


def test_a_withdrawal_returns_the_new_state_and_leaves_the_old_one(look):
    before = look()
    after = OutputWriter(before.output, lambda: None).withdraw(before, ["a.tar"])
    assert (after.ledger, after.files, after.receipts) == (
        look().ledger,
        look().files,
        look().receipts,
    )
    assert (list(before.ledger.done), list(after.files)) == (
        ["a.tar", "part/b.tar"],
        ["part/b.tar"],
    )


def test_publishing_what_is_there_writes_nothing(look, folder):
    state = look()
    OutputWriter(state.output, lambda: None).publish(state)
    before = snapshot(folder)
    OutputWriter(state.output, lease_lost_after(0)).publish(look())
    assert snapshot(folder) == before


def test_a_tar_without_samples_is_not_stored():
    with closing(Spool(KINDS["tokens"], "a.tar")) as spool:
        with spool.create_tar():
            pass
        assert (spool.paths, spool.size) == ([], 0)


@pytest.mark.parametrize("path", ["b/x.pt", "a/../a/x.pt", "a.tar", "_meta/a/x.pt"])
def test_a_shard_cannot_write_another_ones_files(path):
    spool = Spool(KINDS["llada-pt"], "a.tar")
    with closing(spool), pytest.raises(ShardError, match="bad_name"), spool.create(path):
        pass
