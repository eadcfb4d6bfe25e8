"""What the two datasets have in common: an epoch, a place in it, and a state that saves both."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain, compress
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.errors import UsageError
from pipeline.training.ranks import find_rank
from pipeline.training.schedule import Share, rank_share
from pipeline.training.shuffling import derive_seed
from pipeline.training.states import Cursor, Listed, SavedState, encode_state, read_state

MAX_WORKERS = 1024

log = logging.getLogger(__name__)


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
    mix_shards: int | None = None
    by_shape: bool = False

    @property
    def window(self) -> int:
        return self.shuffle_buffer if self.shuffle else 1

    def share(self, total: int) -> Share:
        return rank_share(total, self.rank, self.world_size, self.batch_size, self.drop_last)


def make_order(*, rank: int | None, world_size: int | None, seed: int, **settings: Any) -> Order:
    for name in ("batch_size", "shuffle_buffer", "samples_per_epoch", "mix_shards"):
        if settings.get(name) is not None and settings[name] < 1:
            raise UsageError(f"{name} must be at least 1, but is {settings[name]}.")
    rank, world_size = find_rank(rank, world_size)
    return Order(seed=int(seed), rank=int(rank), world_size=int(world_size), **settings)


@dataclass(frozen=True)
class ReaderPart:
    """One loader worker's part of one epoch."""

    worker: int
    workers: int
    shards: Mapping[str, Listed]  # as they were when the epoch began
    epoch_seed: int  # the same on all ranks and workers
    own_seed: int
    cursor: Cursor


class EpochDataset(IterableDataset[Any]):
    def __init__(self, order: Order, shards: Mapping[str, Listed]) -> None:
        self._order = order
        self._found = dict(shards)
        # Shared memory carries set_epoch() to persistent workers. It also carries a restored epoch
        # and list back from workers, which are the only ones that StatefulDataLoader tells.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._listed = torch.ones(len(shards), dtype=torch.bool).share_memory_()
        self._enter(SavedState(0, self._found, None, 1))
        # For each loader worker, whether it has yet to take up a loaded state.
        self._resuming: torch.Tensor | None = None
        self._loaded_in_worker = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for value in state.values():
            if isinstance(value, torch.Tensor):
                value.share_memory_()

    def _read(self, turn: ReaderPart) -> Iterator[Any]:
        raise NotImplementedError

    def _accept_changes(self, changed: Sequence[str]) -> None:
        """Raises unless the loaded state's epoch can go on although these shards have changed."""
        raise self._refusal(changed, "Restore them")

    def _refusal(self, changed: Sequence[str], advice: str) -> UsageError:
        return UsageError(
            f"{len(changed)} shard(s) have changed or gone since the state was saved, such as "
            f"{changed[0]}. {advice}, or begin the next epoch with "
            f"set_epoch({self._state.epoch + 1})."
        )

    def _enter(self, state: SavedState) -> None:
        self._state = state
        self._shards_json: str | None = None

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next iteration. Call it on every rank, before iterating."""
        self._epoch.fill_(epoch)
        if epoch != self._state.epoch:
            self._enter(SavedState(int(epoch), self._listed_shards(), None, 1))

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch, shards = int(self._epoch), self._state.shards
        cursors = self._cursors_to_resume(worker, workers)
        if self._resuming is not None:
            self._resuming[worker::workers] = False
        if cursors is None:
            shards = self._listed_shards()
            cursors = [Cursor({**asdict(self._order), "worker": worker, "num_workers": workers})]
        self._enter(SavedState(epoch, shards, cursors, workers))
        return chain.from_iterable([self._read(self._turn(cursor)) for cursor in cursors])

    def _turn(self, cursor: Cursor) -> ReaderPart:
        order, epoch, worker = self._order, self._state.epoch, cursor.settings["worker"]
        return ReaderPart(
            worker,
            cursor.settings["num_workers"],
            self._state.shards,
            epoch_seed=derive_seed(order.seed, epoch),
            own_seed=derive_seed(order.seed, epoch, order.rank, worker),
            cursor=cursor,
        )

    def _cursors_to_resume(self, worker: int, workers: int) -> list[Cursor] | None:
        """None if this worker starts the epoch from its beginning."""
        cursors = self._state.cursors
        if self._resuming is None or not self._resuming[worker]:
            return None
        if cursors is None or self._state.epoch != int(self._epoch):
            return None
        if any(cursor.done for cursor in cursors):
            self._require_resumable(cursors)
            return cursors if self._loaded_in_worker else cursors[worker::workers]
        if self._loaded_in_worker:
            # It has yielded nothing, but the other workers may have, and it must follow their plan.
            with suppress(UsageError):
                self._require_resumable(cursors)
                return cursors
        return None

    def _require_resumable(self, cursors: Sequence[Cursor]) -> None:
        for cursor in cursors:
            _require_same(cursor.settings, self._order, self._state.epoch)
        if not self._loaded_in_worker:
            _require_every_part(cursors)
        if changed := self._changed(self._state.shards):
            self._accept_changes(changed)

    def _changed(self, saved: Mapping[str, Listed]) -> list[str]:
        return [name for name, listed in saved.items() if self._found.get(name) != listed]

    def _listed_shards(self) -> dict[str, Listed]:
        return dict(compress(self._found.items(), self._listed.tolist()))

    def state_dict(self) -> dict[str, Any]:
        state = self._state
        if self._shards_json is None:
            self._shards_json = json.dumps(state.shards)
        return encode_state(state.epoch, self._shards_json, state.cursors, state.workers)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the list of shards, and the place too unless a later epoch has been set.

        It also takes the state of a `StatefulDataLoader`, for a loader with any number of workers.
        """
        saved, info = read_state(state), get_worker_info()
        if info and saved.cursors is not None and saved.workers != info.num_workers:
            raise UsageError(
                f"The state was saved with {saved.workers} loader worker(s), and this loader has "
                f"{info.num_workers}, which StatefulDataLoader cannot resume. Pass the loader's "
                "state to the dataset's load_state_dict() instead of the loader's."
            )
        saved = replace(saved, shards=self._with_counts(saved.shards))
        self._check_list(saved)
        self._listed.copy_(torch.tensor([name in saved.shards for name in self._found]))
        if saved.epoch >= int(self._epoch):
            self._epoch.fill_(saved.epoch)
            self._enter(saved)
            self._resuming = torch.ones(MAX_WORKERS, dtype=torch.bool).share_memory_()
            self._loaded_in_worker = info is not None
        else:
            self._enter(SavedState(int(self._epoch), self._listed_shards(), None, 1))

    def _with_counts(self, saved: Mapping[str, Listed]) -> dict[str, Listed]:
        """A state of release 0.1.0 has none, but a shard that is unchanged still has its own."""
        same = {name: found for name, found in self._found.items() if name in saved}
        return {**saved, **{n: found for n, found in same.items() if found.mark == saved[n].mark}}

    def _check_list(self, saved: SavedState) -> None:
        if not (changed := self._changed(saved.shards)):
            return
        if not saved.shards.keys() & self._found.keys():
            raise UsageError(
                f"None of the saved state's shards, such as {changed[0]}, is in this dataset. "
                "Pass the state that this dataset saved, or train on without one."
            )
        # Such a state only serves to give ranks the same list, which it no longer can.
        if saved.cursors is None and saved.epoch == int(self._epoch) == 0:
            raise UsageError(
                f"The saved state lists {len(changed)} shard(s) that have changed or gone, such as "
                f"{changed[0]}. It is from before the first batch, so train on without it."
            )
        log.warning(
            "%d shard(s) have changed or gone since the state was saved, such as %s.",
            len(changed),
            changed[0],
        )


def _require_same(saved: Mapping[str, Any], order: Order, epoch: int) -> None:
    before = {field.name: saved.get(field.name, field.default) for field in fields(order)}
    differences = [
        f"{name}={before[name]} (now {value})"
        for name, value in asdict(order).items()
        if before[name] != value
    ]
    if differences:
        raise UsageError(
            f"The state was saved in the middle of an epoch with {', '.join(differences)}. Resume "
            f"with the same settings, or begin the next epoch with set_epoch({epoch + 1})."
        )


def _require_every_part(cursors: Sequence[Cursor]) -> None:
    workers = cursors[0].settings["num_workers"]
    if sorted(cursor.settings["worker"] for cursor in cursors) != list(range(workers)):
        raise UsageError(
            f"The state holds {len(cursors)} place(s), but its loader had {workers} worker(s). "
            "Pass the whole state of one StatefulDataLoader."
        )
