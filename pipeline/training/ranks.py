"""Which rank this is, and how ranks come to hold the same list of shards."""

from __future__ import annotations

import json
import os
import zlib
from collections import Counter
from typing import Any

import torch.distributed as dist

from pipeline.errors import UsageError
from pipeline.training.shuffling import derive_seed

STORE_VALUE_BYTES = 4_000_000  # a TCPStore refuses values over 8 MB

_agreements: Counter[tuple[str, int, int]] = Counter()


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        if _in_group():
            world_size = dist.get_world_size()
        elif os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise UsageError(
                "WORLD_SIZE is set but torch.distributed has not started, so every rank would read "
                "every sample. Make the dataset after init_process_group(), or pass rank and "
                "world_size."
            )
        else:
            world_size = 1
    if rank is None:
        if world_size == 1:
            rank = 0
        elif _in_group() and world_size == dist.get_world_size():
            rank = dist.get_rank()
        else:
            raise UsageError(f"world_size={world_size} was given without a rank. Pass rank too.")
    if not 0 <= rank < world_size:
        raise UsageError(f"rank must be from 0 to world_size - 1, but is {rank} of {world_size}.")
    return rank, world_size


def agree(topic: str, rows: list[Any], rank: int, world_size: int) -> list[Any]:
    """Returns the `rows` of the first rank that came here with this topic.

    It uses the process group's store, not a broadcast. That needs no device, and cannot hang when
    only some ranks make a dataset, as under pipeline parallelism.
    """
    if world_size == 1 or not _in_group():
        return rows
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    _agreements[topic, rank, world_size] += 1
    key = f"shardtok/{derive_seed(topic, world_size, _agreements[topic, rank, world_size])}"
    if store.add(f"{key}/arrivals", 1) == 1:
        data = zlib.compress(json.dumps(rows).encode())
        starts = range(0, len(data), STORE_VALUE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", data[start : start + STORE_VALUE_BYTES])  # type: ignore[arg-type]
        store.set(key, str(len(starts)))
    pieces = [store.get(f"{key}/{number}") for number in range(int(store.get(key)))]
    return json.loads(zlib.decompress(b"".join(pieces)))
