"""Mixing shards, and batching by shape."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from pipeline import TokenDataset
from pipeline.errors import UsageError
from pipeline.training.schedule import mixed_blocks
from pipeline.training.shuffling import shuffle_windows
from tests.support.training import (
    commit_output,
    grid_members,
    ids_in,
    make_output,
    random_grid,
    sample_ids,
    write_output,
)

COUNTS = [70, 3, 33, 45]
SHAPES = [(1, 2), (2, 1), (1, 2), (2, 2), (1, 2), None]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return commit_output(tmp_path_factory.mktemp("tokens"), COUNTS)


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    """Three shapes, and samples without an image."""

    def fields(shard, index):
        shape = SHAPES[np.random.default_rng([shard, index]).integers(len(SHAPES))]
        return {"txt": b"text", **(grid_members("tokens", random_grid(0, shape)) if shape else {})}

    shards = {
        f"{shard:05d}.tar": {f"{index:04d}": fields(shard, index) for index in range(count)}
        for shard, count in enumerate(COUNTS)
    }
    return write_output(tmp_path_factory.mktemp("shaped"), shards)


def batch_ids(batches):
    return [ids_in([batch]) for batch in batches]


def has_one_shape(batch):
    return "tokens" not in batch or bool(batch["tokens.mask"].all())


@given(
    counts=st.lists(st.integers(1, 99), min_size=1, max_size=9),
    mix=st.integers(1, 4),
    border=st.integers(0, 400),
)
def test_two_stretches_of_a_mixed_epoch_hold_every_sample_once(counts, mix, border):
    spans = [*mixed_blocks(counts, 1, mix, 0, border), *mixed_blocks(counts, 1, mix, border, 999)]
    found = [(span.shard, n) for span in spans for n in range(span.start, span.stop)]
    assert sorted(found) == [(s, n) for s, count in enumerate(counts) for n in range(count)]


@pytest.mark.parametrize(("shards", "readers"), [(8, 1), (40, 64)])
def test_mixed_batches_span_many_shards_and_forget_their_order(shards, readers):
    spans = mixed_blocks([5000] * shards, 0, 16, 0, 5000 * shards // readers)
    places = ((span.shard, n) for span in spans for n in range(span.start, span.stop))
    order = np.array([place for _, place in shuffle_windows(places, 2000, 0, 0)])
    spanned = [len(set(order[start : start + 64, 0])) for start in range(0, len(order) - 63, 64)]
    assert np.mean(spanned) > min(shards, 16) - 0.5
    if readers == 1:
        for shard in range(shards):
            assert abs(np.corrcoef(order[order[:, 0] == shard, 1], range(5000))[0, 1]) < 0.2


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (3, 0), (2, 2)])
def test_mixing_gives_every_sample_once_and_ranks_in_step(tokens, world_size, workers):
    seen = []
    for rank in range(world_size):
        dataset = TokenDataset(tokens, True, 0, rank, world_size, batch_size=8, mix_shards=2)
        batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
        assert len(batches) == len(dataset) == -(-151 // world_size // 8)
        seen += ids_in(batches)
    assert sorted(seen) == sample_ids(COUNTS)


@settings(max_examples=25)
@given(
    stops=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    mix_shards=st.none() | st.integers(1, 3),
    by_shape=st.booleans(),
    drop_last=st.booleans(),
    world_size=st.integers(1, 2),
)
def test_resuming_gives_the_unbroken_batches(shaped, stops, world_size, **options):
    def fresh():
        sizes = {"batch_size": 5, "shuffle_buffer": 12}
        return TokenDataset(shaped, True, 1, 0, world_size, **sizes, **options)

    dataset, seen = fresh(), []
    whole = batch_ids(dataset)
    for stop in stops:
        seen += batch_ids(islice(dataset, stop))
        state, dataset = json.dumps(dataset.state_dict()), fresh()
        dataset.load_state_dict(json.loads(state))
    assert seen + batch_ids(dataset) == whole


@pytest.mark.parametrize(
    ("world_size", "workers", "size"), [(1, 0, 8), (2, 2, 8), (3, 0, 2), (4, 0, 50), (20, 0, 4)]
)
def test_batches_of_one_shape_hold_every_sample_once_with_ranks_in_step(
    shaped, world_size, workers, size
):
    ranks = []
    for rank in range(world_size):
        dataset = TokenDataset(shaped, True, 0, rank, world_size, batch_size=size, by_shape=True)
        ranks.append(list(DataLoader(dataset, batch_size=None, num_workers=workers)))
    batches = [batch for rank in ranks for batch in rank]
    assert sorted(ids_in(batches)) == sample_ids(COUNTS)
    assert all(has_one_shape(batch) and len(batch["txt"]) <= size for batch in batches)
    assert len({len(rank) for rank in ranks}) == 1
    assert len(ranks[0]) <= 151 / world_size / size + 4 * max(workers, 1)


@pytest.mark.parametrize("world_size", [1, 2])
def test_drop_last_gives_only_full_batches_of_one_shape(shaped, world_size):
    options = {"batch_size": 8, "by_shape": True, "drop_last": True}
    ranks = [
        list(TokenDataset(shaped, True, 0, r, world_size, **options)) for r in range(world_size)
    ]
    batches = [batch for rank in ranks for batch in rank]
    assert all(has_one_shape(batch) and len(batch["txt"]) == 8 for batch in batches)
    assert len(set(ids_in(batches))) == 8 * len(batches) >= 151 - world_size * 4 * 7
    assert len({len(rank) for rank in ranks}) == 1


def test_a_rank_with_fewer_samples_than_batches_repeats_one(tmp_path):
    make_output(tmp_path, [3])
    options = {"batch_size": 4, "by_shape": True}
    first, second = (list(TokenDataset(tmp_path, False, 0, r, 2, **options)) for r in (0, 1))
    assert len(first) == len(second) == 2
    assert set(ids_in(first + second)) == set(sample_ids([3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix_shards": 8}, "shuffle=True"),
        ({"mix_shards": 0, "shuffle": True}, "at least 1"),
        ({"by_shape": True}, "batch_size"),
        (
            {"by_shape": True, "batch_size": 64, "drop_last": True, "rank": 0, "world_size": 2},
            "may not fill",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(shaped, options, message):
    with pytest.raises(UsageError, match=message):
        iter(TokenDataset(shaped, **options))
