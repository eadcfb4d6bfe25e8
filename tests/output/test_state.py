def test_receipts_decide_and_a_lost_ledger_only_forgets_what_was_pending(look, folder):
    before = look().ledger
    (folder / "_meta/ledger.jsonl.gz").write_bytes(b"not gzip")
    assert (look().ledger.done, look().ledger.pending) == (before.done, {})
    assert before.pending


def test_a_removed_tar_is_missing_and_a_shortened_one_damaged(look, folder):
    (folder / "a.tar").unlink()
    (folder / "part/b.tar").write_bytes(b"short")
    ledger = look().ledger
    assert (ledger.pending["a.tar"].why, ledger.pending["part/b.tar"].why) == ("missing", "damaged")
    assert not ledger.done


def test_copies_strays_and_leftovers_are_told_apart(look, folder):
    (folder / "theirs.tar").touch()
    (folder / ".shardtok-0123456789abcdef.part").touch()
    state = look()
    assert (state.copied, state.foreign) == ({"a.tar", "part/b.tar"}, {"theirs.tar"})
    assert state.leftovers == [".shardtok-0123456789abcdef.part"]
