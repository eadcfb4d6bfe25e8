import io
import json
import tempfile
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

from pipeline import TokenDataset
from pipeline.errors import UsageError
from tests.support.training import make_output, token_samples, write_output

COUNTS = [11, 2, 17]


def captions(batches):
    return [batch["txt"] for batch in batches]


def start(folder, workers=0, persistent=False, **options):
    dataset = TokenDataset(folder, True, **{"batch_size": 4, "shuffle_buffer": 6, **options})
    return dataset, StatefulDataLoader(
        dataset, batch_size=None, num_workers=workers, persistent_workers=persistent
    )


def through_a_checkpoint(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@settings(max_examples=60)
@given(
    counts=st.lists(st.integers(3, 15), min_size=1, max_size=4),
    stops=st.lists(st.integers(0, 9), max_size=3),
    shuffle=st.booleans(),
    batch_size=st.none() | st.integers(2, 4),
    buffer=st.integers(1, 9),
    rank=st.integers(0, 1),
)
def test_resuming_again_and_again_gives_the_unbroken_order(
    counts, stops, shuffle, batch_size, buffer, rank
):
    with tempfile.TemporaryDirectory() as folder:
        make_output(folder, counts)

        def fresh():
            options = {"batch_size": batch_size, "shuffle_buffer": buffer}
            return TokenDataset(folder, shuffle, 1, rank, 2, **options)

        dataset, seen = fresh(), []
        dataset.set_epoch(3)
        whole = captions(dataset)
        for stop in stops:
            seen += captions(islice(dataset, stop))
            state, dataset = json.dumps(dataset.state_dict()), fresh()
            dataset.load_state_dict(json.loads(state))
        assert seen + captions(dataset) == whole


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_a_resumed_run_is_not_disturbed_by_a_top_up(tmp_path, workers, persistent):
    dataset, loader = start(make_output(tmp_path, COUNTS), workers, persistent)
    dataset.set_epoch(2)
    batches = iter(loader)
    assert len(list(islice(batches, 3))) == 3
    state = through_a_checkpoint(loader.state_dict())
    rest = captions(batches)
    dataset.set_epoch(3)
    following = captions(loader)

    make_output(tmp_path, [20], first=7)
    dataset, loader = start(tmp_path, workers, persistent)
    loader.load_state_dict(state)
    assert captions(loader) == rest
    assert len(loader) == len(following) == 8
    dataset.set_epoch(3)
    assert captions(loader) == following


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [8, 9], ids=["after the last batch", "after the loop"])
def test_a_state_from_the_end_of_an_epoch_does_not_empty_the_next(tmp_path, workers, steps):
    dataset, loader = start(make_output(tmp_path, COUNTS), workers)
    assert len(list(islice(loader, steps))) == 8
    state = through_a_checkpoint(loader.state_dict())
    dataset.set_epoch(1)
    expected = captions(loader)

    dataset, loader = start(tmp_path, workers)
    loader.load_state_dict(state)
    dataset.set_epoch(1)
    assert sorted(captions(loader)) == sorted(expected)


def test_other_settings_are_refused_within_an_epoch_and_taken_for_the_next(tmp_path):
    saved, _ = start(make_output(tmp_path, COUNTS))
    next(iter(saved))
    dataset, _ = start(tmp_path, rank=0, world_size=2)
    dataset.load_state_dict(saved.state_dict())
    with pytest.raises(UsageError, match=r"world_size=1 \(now 2\).*set_epoch\(1\)"):
        iter(dataset)
    dataset.set_epoch(1)
    assert sum(map(len, captions(dataset))) == 15


def test_a_state_from_before_the_first_batch_gives_its_list_to_any_rank(tmp_path):
    first, _ = start(make_output(tmp_path, COUNTS), rank=0, world_size=2)
    state = first.state_dict()
    second, _ = start(make_output(tmp_path, [20], first=7), rank=1, world_size=2)
    second.load_state_dict(state)
    seen = [text for dataset in (first, second) for batch in captions(dataset) for text in batch]
    assert len(seen) == len(set(seen)) == sum(COUNTS)


def test_a_state_is_refused_once_one_of_its_shards_was_redone(tmp_path):
    state = TokenDataset(make_output(tmp_path, COUNTS)).state_dict()
    write_output(tmp_path, {"00001.tar": token_samples(9, 2)})
    with pytest.raises(UsageError, match=r"00001\.tar"):
        TokenDataset(tmp_path).load_state_dict(state)
