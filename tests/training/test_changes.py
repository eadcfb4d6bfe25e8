"""Resuming after shards have lost samples, and with another number of loader workers."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import pipeline
from pipeline import TokenDataset
from pipeline.errors import UsageError
from tests.support.commands import shardtok_here
from tests.support.corpus import image_bytes, write_tar
from tests.support.training import commit_output, ids_in, make_output, sample_ids

COUNTS = [70, 12, 40]
ALL = sample_ids(COUNTS)
# Some of the first shard, and all of the second.
REMOVED = {*ALL[3:70:5], *ALL[70:82]}
LEFT = sorted(set(ALL) - REMOVED)


def start(folder, workers=0, **options):
    dataset = TokenDataset(folder, True, **{"batch_size": 4, "shuffle_buffer": 9, **options})
    return dataset, StatefulDataLoader(dataset, batch_size=None, num_workers=workers)


def stop_after(steps, folder, workers=0, **options):
    """The batches so far, and the loader's state."""
    _, loader = start(folder, workers, **options)
    return list(islice(loader, steps)), loader.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_after_a_removal_a_state_loads_for_a_later_epoch(tmp_path, workers):
    _, state = stop_after(5, commit_output(tmp_path, COUNTS), workers)
    dataset, loader = start(commit_output(tmp_path, [*COUNTS, 9], REMOVED), workers)
    loader.load_state_dict(state)
    dataset.set_epoch(1)
    assert sorted(ids_in(loader)) == LEFT


def test_after_a_removal_the_same_epoch_needs_the_option(tmp_path):
    _, state = stop_after(5, commit_output(tmp_path, COUNTS))
    dataset, _ = start(commit_output(tmp_path, COUNTS, REMOVED))
    dataset.load_state_dict(state)
    with pytest.raises(UsageError, match=r"00000\.tar.*allow_changed_shards.*set_epoch\(1\)"):
        iter(dataset)
    dataset.set_epoch(1)
    assert sorted(ids_in(dataset)) == LEFT


@pytest.mark.parametrize(
    ("steps", "workers", "options"),
    [(1, 2, {}), (11, 0, {}), (11, 0, {"mix_shards": 3}), (3, 0, {"by_shape": True})],
)
def test_an_epoch_goes_on_after_a_removal_with_nothing_repeated_or_missed(
    tmp_path, steps, workers, options
):
    before, state = stop_after(steps, commit_output(tmp_path, COUNTS), workers, **options)
    commit_output(tmp_path, COUNTS, REMOVED)
    after = []
    for stop in (4, None):
        dataset, loader = start(tmp_path, workers, allow_changed_shards=True, **options)
        loader.load_state_dict(state)
        after += islice(loader, stop)
        state = loader.state_dict()
    assert sorted(ids_in(after)) == sorted(set(LEFT) - set(ids_in(before)))
    dataset.set_epoch(1)
    assert sorted(ids_in(loader)) == LEFT


@pytest.mark.parametrize("by_shape", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_stay_in_step_through_a_removal(tmp_path, drop_last, by_shape):
    options = {"world_size": 2, "batch_size": 2, "drop_last": drop_last, "by_shape": by_shape}
    commit_output(tmp_path, COUNTS)
    whole = [list(start(tmp_path, rank=rank, **options)[0]) for rank in (0, 1)]
    stopped = [stop_after(2, tmp_path, rank=rank, **options) for rank in (0, 1)]
    commit_output(tmp_path, COUNTS, REMOVED)
    for rank, (before, state) in enumerate(stopped):
        dataset, _ = start(tmp_path, rank=rank, allow_changed_shards=True, **options)
        dataset.load_state_dict(state)
        after = list(dataset)
        assert len(before + after) == len(whole[0])
        assert not REMOVED & set(ids_in(after))
        if not (by_shape and drop_last):  # Then other samples may be the ones left over.
            assert set(ids_in(whole[rank])) - REMOVED <= set(ids_in(before + after))
        assert not drop_last or {len(batch["txt"]) for batch in after} == {2}


def test_an_epoch_goes_on_exactly_through_one_takedown_after_another(tmp_path, tiny_model):
    members = {f"{n}.jpg": image_bytes(n, (32, 32)) if n else b"no image" for n in range(70)}
    source, output = write_tar(tmp_path / "in/a.tar", members), tmp_path / "tokens"
    options = {"model": tiny_model, "view": "square:32", "executor": "inline"}
    pipeline.run(pipeline.Job(input=source, output=output, **options))

    def remove(*keys):
        (tmp_path / "list.txt").write_text("\n".join(map(str, keys)))
        assert shardtok_here("remove", output, "--list", tmp_path / "list.txt").returncode == 0

    remove(2, 50)
    before, state = stop_after(3, output, mix_shards=1)
    remove(0, 1, 5, 40)
    remove(3, 4, 69)
    dataset, _ = start(output, mix_shards=1, allow_changed_shards=True)
    dataset.load_state_dict(state)
    left = {("a.tar", str(n)) for n in range(6, 69) if n not in (40, 50)}
    assert sorted(ids_in(dataset)) == sorted(left - set(ids_in(before)))


def test_without_a_table_only_a_shard_that_was_being_read_is_inexact(tmp_path):
    dataset = TokenDataset(commit_output(tmp_path, [10, 10, 10]), batch_size=5)
    before = ids_in(islice(dataset, 3))
    removed = {(f"0000{shard}.tar", "0001") for shard in range(3)}
    for table in commit_output(tmp_path, [10, 10, 10], removed).glob("*.parquet"):
        table.unlink()
    resumed = TokenDataset(tmp_path, batch_size=5, allow_changed_shards=True)
    resumed.load_state_dict(dataset.state_dict())
    missed = {("00001.tar", "0005")}
    assert ids_in(resumed) == sorted(set(sample_ids([10] * 3)) - {*before, *removed, *missed})


def test_a_state_of_the_first_release_loads_for_a_later_epoch_after_a_removal(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format-1"
    state = json.loads((stored / "loader-states.json").read_text())["tokens"]["state"]
    index = shutil.copytree(stored / "output", tmp_path / "output") / "index.json"
    index.write_text(json.dumps({"shardlist": json.loads(index.read_text())["shardlist"][1:]}))
    dataset = TokenDataset(index.parent, True, 3, allow_changed_shards=True)
    dataset.load_state_dict(state)
    with pytest.raises(UsageError, match=r"did not save their counts.*set_epoch\(3\)"):
        iter(dataset)
    dataset.set_epoch(3)
    assert sorted(sample["txt"] for sample in dataset) == ["caption 2", "caption 3"]


def test_the_state_of_another_output_is_refused(tmp_path):
    _, state = stop_after(1, make_output(tmp_path / "a", [9]))
    dataset, _ = start(make_output(tmp_path / "b", [9], first=1))
    with pytest.raises(UsageError, match="None of the saved state's shards"):
        dataset.load_state_dict(state)
    with pytest.raises(UsageError, match="no state"):
        dataset.load_state_dict({"model": {}})


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 0), (0, 2)])
def test_the_dataset_takes_a_loaders_state_for_any_number_of_workers(tmp_path, before, after):
    _, loader = start(make_output(tmp_path, COUNTS), before)
    whole = [batch["txt"] for batch in loader]
    seen, state = stop_after(5, tmp_path, before)
    dataset, loader = start(tmp_path, after)
    dataset.load_state_dict(state)
    seen += islice(loader, 4)
    state, (_, loader) = loader.state_dict(), start(tmp_path, after)
    loader.load_state_dict(state)
    assert sorted(batch["txt"] for batch in [*seen, *loader]) == sorted(whole)


def test_a_loaded_place_counts_once_although_workers_are_forked_anew(tmp_path):
    seen, state = stop_after(5, make_output(tmp_path, COUNTS))
    dataset, _ = start(tmp_path)
    dataset.load_state_dict(state)
    loader = DataLoader(dataset, batch_size=None, num_workers=2)
    assert sorted(ids_in([*seen, *loader])) == sorted(ids_in(loader)) == ALL


def test_a_state_from_before_the_epoch_leaves_every_pass_whole(tmp_path):
    dataset, _ = start(make_output(tmp_path, COUNTS))
    dataset.load_state_dict(dataset.state_dict())
    assert sorted(ids_in(dataset)) == sorted(ids_in(dataset)) == ALL


@pytest.mark.parametrize(("workers", "epoch"), [(1, 1), (3, 0)])
def test_a_loader_with_other_workers_says_where_its_state_goes(tmp_path, workers, epoch):
    _, state = stop_after(5, make_output(tmp_path, COUNTS), 2)
    dataset, loader = start(tmp_path, workers)
    dataset.set_epoch(epoch)
    loader.load_state_dict(state)
    with pytest.raises(
        UsageError, match=r"saved with 2 loader.*dataset's load_state_dict"
    ) as error:
        iter(loader)
    error.value.__traceback__ = None  # lets the workers of the failed start end now
