import pytest

from pipeline.errors import ShardError, StorageError, UsageError
from pipeline.output.manifest import read_manifest
from pipeline.output.reader import CHANGED, indexed_shards, open_shard, read_indexed


def flip(path):
    path.write_bytes(path.read_bytes().replace(b"caption 1", b"Caption 1"))


def test_receipts_and_the_index_give_the_same_samples(look):
    state = look()
    shards = indexed_shards(state.output)
    assert [shard.url for shard in shards] == sorted(state.ledger.done) == ["a.tar", "part/b.tar"]
    for shard in shards:
        with open_shard(state, shard.url) as reader, reader.checked() as samples:
            assert list(samples) == list(read_indexed(state.output, shard, 2))


def test_a_check_covers_the_part_that_the_caller_did_not_read(look, folder):
    flip(folder / "a.tar")
    with open_shard(look(), "a.tar") as reader:
        assert next(iter(reader)).fields["txt"] == b"caption 0"
        assert reader.bytes_read < (folder / "a.tar").stat().st_size
        with pytest.raises(ShardError, match=CHANGED):
            reader.check()


@pytest.mark.parametrize(
    ("damaged", "raised", "seen"),
    [(True, KeyError, ShardError), (False, KeyError, KeyError), (True, StorageError, StorageError)],
)
def test_damage_is_named_as_the_cause_of_a_parsers_error(look, folder, damaged, raised, seen):
    if damaged:
        flip(folder / "a.tar")
    with pytest.raises(seen), open_shard(look(), "a.tar") as reader, reader.checked():
        raise raised


def test_an_output_of_another_kind_is_refused_with_the_command_that_is_wanted(look):
    with pytest.raises(UsageError, match=r"of the kind tokens.*`shardtok pack`"):
        read_manifest(look().output, "packed")
