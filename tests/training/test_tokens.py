import copy
import io
import json
import pickle
import tempfile
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from pipeline import TokenDataset
from pipeline.errors import ShardError, UsageError
from pipeline.shards.fields import npy_bytes
from pipeline.storage import Storage
from tests.support.training import (
    grid_members,
    ids_in,
    make_output,
    random_grid,
    sample_ids,
    token_samples,
    write_output,
)


def ids_of(samples):
    return [(sample["__shard__"], sample["__key__"]) for sample in samples]


def one_shard(folder, *samples, views=("native:800",)):
    return write_output(folder, {"a.tar": dict(enumerate(samples))}, views)


@settings(max_examples=15)
@given(
    counts=st.lists(st.integers(1, 25), min_size=1, max_size=5).filter(lambda c: sum(c) > 3),
    world_size=st.integers(1, 3),
    workers=st.integers(0, 3),
    batch_size=st.integers(2, 5),
    shuffle=st.booleans(),
)
def test_real_loaders_give_every_sample_exactly_once(
    counts, world_size, workers, batch_size, shuffle
):
    with tempfile.TemporaryDirectory() as folder:
        make_output(folder, counts)
        ranks = []
        for rank in range(world_size):
            dataset = TokenDataset(
                folder, shuffle, 5, rank, world_size, batch_size=batch_size, shuffle_buffer=7
            )
            loader = DataLoader(dataset, batch_size=None, num_workers=workers)
            batches = list(loader)
            assert len(batches) == len(loader)
            ranks.append((len(batches), ids_in(batches)))
    sizes = [len(ids) for _, ids in ranks]
    assert sorted(each for _, ids in ranks for each in ids) == sample_ids(counts)
    assert max(sizes) - min(sizes) <= 1
    assert len({steps for steps, _ in ranks}) == 1


@settings(max_examples=40)
@given(
    counts=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    world_size=st.integers(1, 7),
    seed=st.integers(0, 9),
)
def test_single_samples_come_once_even_with_more_ranks_than_samples(counts, world_size, seed):
    with tempfile.TemporaryDirectory() as folder:
        make_output(folder, counts)
        datasets = [TokenDataset(folder, True, seed, r, world_size) for r in range(world_size)]
        ranks = [ids_of(dataset) for dataset in datasets]
    assert sorted(each for ids in ranks for each in ids) == sample_ids(counts)
    assert list(map(len, ranks)) == list(map(len, datasets))


def test_without_shuffle_samples_keep_their_order_and_ids(tmp_path):
    samples = list(TokenDataset(make_output(tmp_path, [3, 2])))
    assert ids_of(samples) == sample_ids([3, 2])
    last = samples[-1]
    assert set(last) == {"__key__", "__shard__", "tokens", "tokens.json", "txt"}
    assert last["tokens"].dtype == torch.int64
    assert last["tokens"].tolist() == random_grid([1, 1]).tolist()
    assert last["txt"] == "caption 1 1"


def test_the_order_follows_from_seed_and_epoch(tmp_path):
    make_output(tmp_path, [20, 20])

    def order(seed, epoch):
        dataset = TokenDataset(tmp_path, shuffle=True, seed=seed)
        dataset.set_epoch(epoch)
        return tuple(ids_of(dataset))

    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0), tuple(sample_ids([20, 20]))}) == 4


def test_ranks_and_workers_do_not_share_a_permutation(tmp_path):
    make_output(tmp_path, [80])
    steps = set()
    for rank in range(2):
        dataset = TokenDataset(tmp_path, True, 0, rank, 2, batch_size=20)
        for batch in DataLoader(dataset, batch_size=None, num_workers=2):
            steps.add(tuple(np.diff([int(key) for key in batch["__key__"]]) % 80))
    assert len(steps) == 4


def test_drop_last_gives_full_batches_and_drops_other_samples_each_epoch(tmp_path):
    dataset = TokenDataset(make_output(tmp_path, [14]), True, batch_size=4, drop_last=True)
    seen = set()
    for epoch in range(6):
        dataset.set_epoch(epoch)
        batches = list(dataset)
        assert [len(batch["tokens"]) for batch in batches] == [4] * len(dataset) == [4] * 3
        seen.update(ids_in(batches))
    assert len(seen) == 14


@pytest.mark.parametrize("duplicate", [lambda same: same, copy.deepcopy])
def test_set_epoch_reaches_persistent_workers(tmp_path, duplicate):
    dataset = duplicate(TokenDataset(make_output(tmp_path, [9, 9]), True, batch_size=3))
    persistent = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    first = ids_in(persistent)
    dataset.set_epoch(1)
    assert (
        first != ids_in(persistent) == ids_in(DataLoader(dataset, batch_size=None, num_workers=2))
    )


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_read_s3_after_their_parent_has(tmp_path, s3, start, workers):
    make_output(tmp_path, [5, 8])
    for path in tmp_path.rglob("*.*"):
        Storage().put(f"{s3}/tokens/{path.relative_to(tmp_path)}", path.read_bytes())
    dataset = TokenDataset(f"{s3}/tokens", shuffle=True, batch_size=2)
    assert sorted(ids_in(dataset)) == sample_ids([5, 8])
    options = {"multiprocessing_context": start, "persistent_workers": True, "timeout": 200}
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, **options)
    first = ids_in(loader)
    dataset.set_epoch(1)
    second = ids_in(loader)
    assert first != second
    assert sorted(first) == sorted(second) == sample_ids([5, 8])


def test_only_shards_committed_at_the_start_are_read(tmp_path):
    make_output(tmp_path, [3])
    (tmp_path / "late.tar").write_bytes((tmp_path / "00000.tar").read_bytes())
    dataset = TokenDataset(tmp_path)
    make_output(tmp_path, [4], first=1)
    assert ids_of(dataset) == sample_ids([3])
    assert len(TokenDataset(tmp_path)) == 7


@pytest.mark.parametrize("count", [None, 1, 3, 40])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_that_was_redone_is_an_error_before_the_epoch_ends(tmp_path, count, rank):
    """With 1 or 3 samples the tar keeps its size, and with 3 its count too."""
    shard = write_output(tmp_path, {"a.tar": {key: {"txt": b"old"} for key in "xyz"}}) / "a.tar"
    dataset, size = TokenDataset(tmp_path, rank=rank, world_size=2), shard.stat().st_size
    shard.unlink()
    if count:
        write_output(tmp_path, {"a.tar": {key: {"txt": b"new"} for key in range(count)}})
        assert (shard.stat().st_size == size) == (count < 40)
    with pytest.raises(ShardError, match=r"a\.tar .* since"):
        list(islice(dataset, len(dataset)))


def test_a_grid_that_no_longer_parses_names_its_shard(tmp_path):
    shard = make_output(tmp_path, [3]) / "00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"'descr'", b"(((((((", 1))
    with pytest.raises(ShardError, match=r"00000\.tar was damaged"):
        next(iter(TokenDataset(tmp_path)))


def test_a_shard_that_was_redone_with_the_same_bytes_is_read(tmp_path):
    dataset = TokenDataset(make_output(tmp_path, [3]))
    (tmp_path / "00000.tar").unlink()
    write_output(tmp_path, {"00000.tar": token_samples(0, 3)})
    assert ids_of(dataset) == sample_ids([3])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_fields_are_decoded_but_never_unpickled(tmp_path):
    trap, objects = Trap(tmp_path / "unpickled"), io.BytesIO()
    np.save(objects, np.array([trap]))
    kept = {
        **dict.fromkeys(["pkl", "pyd", "pth"], pickle.dumps(trap)),
        "objects.npy": objects.getvalue(),
        "bad.json": b"{",
        "cut.npy": npy_bytes(np.arange(9))[:-1],
    }
    column_major = io.BytesIO()
    np.save(column_major, np.arange(6, dtype=">f4").reshape(2, 3).T)
    decoded = {"cls": b"7\n", "JSON": b'{"a": 1}', "text.tokens.npy": column_major.getvalue()}
    (sample,) = TokenDataset(one_shard(tmp_path, kept | decoded))
    assert not trap.path.exists()
    assert {name: sample[name] for name in kept} == kept
    assert (sample["cls"], sample["JSON"]) == (7, {"a": 1})
    assert sample["text.tokens.npy"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_batch_pads_grids_and_keeps_fields_that_only_some_samples_have(tmp_path):
    wide, tall = np.array([[1, 2, 3]]), np.array([[4], [5]])
    both = {"cls": b"3", "clip.image.npy": npy_bytes(np.ones(4, np.float16))}
    first = {**grid_members("tokens", wide), **both, "txt": b"one", "x.npy": npy_bytes(wide)}
    second = {**grid_members("tokens", tall), **both, **grid_members("left.tokens", wide)}
    (batch,) = TokenDataset(one_shard(tmp_path, first, second), batch_size=2)
    assert batch["tokens"].tolist() == [[[1, 2, 3], [0, 0, 0]], [[4, 0, 0], [5, 0, 0]]]
    assert torch.equal(batch["tokens.mask"], batch["tokens"] > 0)
    assert batch["left.tokens.mask"].tolist() == [[[False] * 3], [[True] * 3]]
    assert batch["txt"] == ["one", None]
    assert batch["cls"].tolist() == [3, 3]
    assert batch["clip.image.npy"].shape == (2, 4)
    assert (batch["x.npy"][0].tolist(), batch["x.npy"][1]) == (wide.tolist(), None)


def test_a_view_is_picked_and_loses_its_name(tmp_path):
    stems = ["lo.tokens", "hi.tokens", "hi.lo.tokens", "hi.hi.tokens"]
    fields = {}
    for number, stem in enumerate(stems):
        fields |= grid_members(stem, np.array([[number]]))
    one_shard(tmp_path, fields, views=["lo=square:256", "hi=bucket:512"])

    def grids(view):
        (sample,) = TokenDataset(tmp_path, view=view)
        return {name: ids.item() for name, ids in sample.items() if name.endswith("tokens")}

    assert grids("lo") == grids("square:256") == {"tokens": 0, "hi.tokens": 2}
    assert grids("hi") == {"tokens": 1, "hi.tokens": 3}
    assert list(grids(None)) == stems
    with pytest.raises(UsageError, match="lo=square:256, hi=bucket:512"):
        grids("mid")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"world_size": 2}, "Pass rank"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 1, "rank": 0, "world_size": 2}, "same number of batches"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        TokenDataset(make_output(tmp_path, [3]), **options)


def test_a_dataset_made_before_the_process_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(UsageError, match="init_process_group"):
        TokenDataset(make_output(tmp_path, [3]))


def test_a_folder_without_finished_shards_is_refused(tmp_path):
    with pytest.raises(UsageError):
        TokenDataset(tmp_path)
    with pytest.raises(UsageError, match="no finished shard"):
        TokenDataset(make_output(tmp_path, []))


@pytest.mark.parametrize("name", ["../outside.tar", "/outside.tar", "a/../../b.tar"])
def test_an_index_cannot_point_outside_its_output(tmp_path, name):
    index = make_output(tmp_path, [1]) / "index.json"
    index.write_text(index.read_text().replace('"00000.tar"', json.dumps(name)))
    with pytest.raises(UsageError, match="outside"):
        TokenDataset(tmp_path)
