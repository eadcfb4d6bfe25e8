from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import UsageError
from pipeline.training.schedule import Span, cut, rank_share
from pipeline.training.shuffling import shuffle_windows


@settings(max_examples=400)
@given(
    counts=st.lists(st.integers(1, 40), min_size=1, max_size=8),
    world_size=st.integers(1, 9),
    workers=st.integers(1, 5),
    batch_size=st.none() | st.integers(1, 7),
    drop_last=st.booleans(),
)
def test_ranks_and_workers_divide_an_epoch_without_loss(
    counts, world_size, workers, batch_size, drop_last
):
    total, size = sum(counts), batch_size or 1
    spans = [Span(shard, 0, count) for shard, count in enumerate(counts)]
    if batch_size and not drop_last and total % world_size and (size == 1 or total < world_size):
        with pytest.raises(UsageError, match="same number of batches"):
            rank_share(total, 0, world_size, batch_size, drop_last)
        return
    seen, sizes_by_rank = Counter(), []
    for rank in range(world_size):
        share, sizes = rank_share(total, rank, world_size, batch_size, drop_last), []
        for worker in range(workers):
            own = share.of_worker(worker, workers)
            sizes += own.sizes_after(0)
            for span in cut(spans, own.start, own.start + own.samples):
                seen.update((span.shard, index) for index in range(span.start, span.stop))
        assert len(sizes) == share.batches
        assert all(1 <= each <= size for each in sizes)
        sizes_by_rank.append(sizes)

    samples = [sum(sizes) for sizes in sizes_by_rank]
    assert set(seen.values()) <= {1}
    assert len(seen) == sum(samples)
    assert max(samples) - min(samples) <= 1
    if drop_last:
        assert sizes_by_rank == [[size] * (total // world_size // size)] * world_size
    else:
        assert len(seen) == total
        assert all(sizes[:-2] == [size] * len(sizes[:-2]) for sizes in sizes_by_rank)
    if batch_size:
        assert len({len(sizes) for sizes in sizes_by_rank}) == 1


def test_a_spare_sample_does_not_give_one_rank_another_batch():
    sizes = [list(rank_share(17, rank, 2, 4, False).sizes_after(0)) for rank in (0, 1)]
    assert sizes == [[4, 3, 2], [4, 2, 2]]


@given(total=st.integers(0, 40), size=st.integers(1, 12), taken=st.integers(0, 40))
def test_a_shuffle_goes_on_from_any_place(total, size, taken):
    whole = list(shuffle_windows(iter(range(total)), size, 7, 0))
    rest = shuffle_windows(iter(range(taken // size * size, total)), size, 7, taken)
    assert sorted(item for _, item in whole) == list(range(total))
    assert list(rest) == whole[taken:]
