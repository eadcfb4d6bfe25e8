"""What the two datasets have in common: an epoch, a place in it, and a state that saves both."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.errors import UsageError
from pipeline.training.ranks import find_rank
from pipeline.training.schedule import Share, rank_share
from pipeline.training.shuffling import derive_seed

STATE_FORMAT = 1


@dataclass(frozen=True)
class Order:
    """Every setting that decides which sample comes where."""

    shuffle: bool
    seed: int
    rank: int
    world_size: int
    batch_size: int | None
    drop_last: bool
    shuffle_buffer: int
    samples_per_epoch: int | None = None

    @property
    def window(self) -> int:
        return self.shuffle_buffer if self.shuffle else 1

    def share(self, total: int) -> Share:
        return rank_share(total, self.rank, self.world_size, self.batch_size, self.drop_last)


def make_order(*, rank: int | None, world_size: int | None, seed: int, **settings: Any) -> Order:
    for name in ("batch_size", "shuffle_buffer", "samples_per_epoch"):
        if settings.get(name) is not None and settings[name] < 1:
            raise UsageError(f"{name} must be at least 1, but is {settings[name]}.")
    rank, world_size = find_rank(rank, world_size)
    return Order(seed=int(seed), rank=int(rank), world_size=int(world_size), **settings)


@dataclass
class Cursor:
    """How far one loader worker has come. Only a place is saved, never a sample."""

    epoch: int
    settings: dict[str, Any]
    done: int = 0  # samples yielded
    # Without counts, `done` does not say where to go on reading; see `rounds`.
    round: int = 0
    taken: int = 0  # pairs of this round that left the shuffle, skipped ones among them
    mark: tuple[int, ...] = ()  # where the shuffle's window begins


@dataclass(frozen=True)
class Turn:
    """One loader worker's pass through one epoch."""

    worker: int
    workers: int
    shards: list[int]  # places in the dataset's list
    epoch_seed: int  # the same on all ranks and workers
    own_seed: int
    cursor: Cursor


class EpochDataset(IterableDataset[Any]):
    """`shards` maps each shard's name to a word that changes when the shard does."""

    def __init__(self, order: Order, shards: Mapping[str, str]) -> None:
        self._order = order
        self._shard_marks = dict(shards)
        # Shared memory carries set_epoch() to persistent workers. It also carries a restored epoch
        # and list back from workers, which are the only ones that StatefulDataLoader tells.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._listed = torch.ones(len(shards), dtype=torch.bool).share_memory_()
        self._saved_list: str | None = None
        self._cursor = Cursor(0, {})
        self._resuming = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for value in state.values():
            if isinstance(value, torch.Tensor):
                value.share_memory_()

    def _read(self, turn: Turn) -> Iterator[Any]:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration. Call it on every rank, before iterating."""
        self._epoch.fill_(epoch)
        if epoch != self._cursor.epoch:
            self._cursor, self._resuming = Cursor(int(epoch), {}), False

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch, order = int(self._epoch), self._order
        settings = {**asdict(order), "worker": worker, "num_workers": workers}
        if self._resuming and self._cursor.epoch == epoch and self._cursor.done:
            _require_same(self._cursor, settings)
        else:
            self._cursor = Cursor(epoch, settings)
        self._resuming, self._saved_list = False, None
        return self._read(
            Turn(
                worker,
                workers,
                shards=self._listed_shards(),
                epoch_seed=derive_seed(order.seed, epoch),
                own_seed=derive_seed(order.seed, epoch, order.rank, worker),
                cursor=self._cursor,
            )
        )

    def _listed_shards(self) -> list[int]:
        return self._listed.nonzero().flatten().tolist()

    def state_dict(self) -> dict[str, Any]:
        # The loader takes and compares a state after every batch. One cached string makes that
        # cheap for any number of shards.
        if self._saved_list is None:
            shards = list(self._shard_marks.items())
            self._saved_list = json.dumps(dict(shards[i] for i in self._listed_shards()))
        return {
            "format": STATE_FORMAT,
            "shards": self._saved_list,
            "cursor": {**vars(self._cursor)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the list of shards, and the place too unless a later epoch has been set."""
        if state.get("format") != STATE_FORMAT:
            raise UsageError(
                "This is not a dataset state that this version of shardtok can read. "
                "A loader's state goes to the loader's load_state_dict()."
            )
        saved = json.loads(state["shards"])
        changed = [name for name, mark in saved.items() if self._shard_marks.get(name) != mark]
        if changed:
            raise UsageError(
                f"The saved state lists {len(changed)} shard(s) that have changed or gone, such as "
                f"{changed[0]}. Restore them, or train on without this state."
            )
        self._listed.copy_(torch.tensor([name in saved for name in self._shard_marks]))
        self._saved_list = None
        cursor = Cursor(**state["cursor"])
        if cursor.epoch >= int(self._epoch):
            self._epoch.fill_(cursor.epoch)
            self._cursor, self._resuming = cursor, True


def _require_same(saved: Cursor, settings: Mapping[str, Any]) -> None:
    differences = [
        f"{name}={saved.settings.get(name)} (now {value})"
        for name, value in settings.items()
        if saved.settings.get(name) != value
    ]
    if differences:
        raise UsageError(
            f"The state was saved in the middle of an epoch with {', '.join(differences)}. Resume "
            f"with the same settings, or begin the next epoch with set_epoch({saved.epoch + 1})."
        )
