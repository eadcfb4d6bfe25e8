"""What a dataset saves in a checkpoint: an epoch, a list of shards and places, never samples."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.errors import UsageError

STATE_FORMAT = 2


class Listed(NamedTuple):
    """A shard as a dataset found it."""

    mark: str  # changes when the shard does
    samples: int | None = None  # unknown for input shards, and in a state of release 0.1.0


@dataclass
class Cursor:
    """How far one loader worker's part of an epoch has been read."""

    settings: dict[str, Any]
    done: int = 0  # samples yielded
    # Without counts, `done` does not say where to go on reading; see `rounds`.
    round: int = 0
    taken: int = 0  # samples of this round that left the shuffle, skipped ones among them
    mark: tuple[int, ...] = ()  # where the shuffle's window begins
    # For batches of one shape; see `shapes`.
    held: Sequence[Sequence[int]] = ()  # the shard and number of each sample that waits for a batch
    batches_left: int | None = None


@dataclass(frozen=True)
class SavedState:
    epoch: int
    shards: dict[str, Listed]
    cursors: list[Cursor] | None
    """None until the epoch has begun. A worker has several if it took over other workers' parts."""
    workers: int
    """Of the loader that saved it."""


def encode_state(
    epoch: int, shards: str, cursors: Sequence[Cursor] | None, workers: int
) -> dict[str, Any]:
    """`shards` is JSON already, because a loader takes and compares a state after every batch."""
    return {
        "format": STATE_FORMAT,
        "epoch": epoch,
        "shards": shards,
        "cursors": None if cursors is None else [{**vars(cursor)} for cursor in cursors],
        "workers": workers,
    }


def read_state(state: Mapping[str, Any]) -> SavedState:
    """Takes a dataset's state, or a loader's, which holds one for each of its workers."""
    try:
        first, *others = map(_decode, _find_states(state))
    except (ValueError, TypeError, KeyError):
        raise UsageError(
            "This is no state that this version of shardtok can read. Pass what state_dict() of "
            "the dataset or of its StatefulDataLoader returned."
        ) from None
    if any((each.epoch, each.shards) != (first.epoch, first.shards) for each in others):
        raise UsageError("This holds the states of several datasets. Pass that of one loader.")
    if first.cursors is None:
        return first
    return replace(first, cursors=[c for each in (first, *others) for c in each.cursors or ()])


def _find_states(value: Any) -> Iterator[Mapping[str, Any]]:
    """By their content, since the keys around them are private to the loader."""
    if isinstance(value, Mapping):
        if {"format", "shards"} <= value.keys():
            yield value
        else:
            for inner in value.values():
                yield from _find_states(inner)


def _decode(state: Mapping[str, Any]) -> SavedState:
    shards = json.loads(state["shards"])
    if state["format"] == 1:
        values = dict(state["cursor"])
        epoch, cursor = values.pop("epoch"), Cursor(**values)
        return SavedState(
            epoch,
            {name: Listed(mark) for name, mark in shards.items()},
            [cursor] if cursor.settings else None,
            cursor.settings.get("num_workers", 1),
        )
    if state["format"] != STATE_FORMAT:
        raise ValueError("a later format")
    return SavedState(
        state["epoch"],
        {name: Listed(*listed) for name, listed in shards.items()},
        None if state["cursors"] is None else [Cursor(**values) for values in state["cursors"]],
        state["workers"],
    )
