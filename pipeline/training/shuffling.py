"""Seeded randomness, and a shuffle that can be resumed without saving its buffer."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def derive_seed(*parts: int | str) -> int:
    """Unrelated for different parts, unlike a sum: seed 1 in epoch 0 is not seed 0 in epoch 1."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def shuffle_windows(items: Iterator[T], size: int, seed: int, taken: int) -> Iterator[tuple[T, T]]:
    """Shuffles each run of `size` items, and yields (the run's first item, an item).

    To go on after `taken` items, `items` must begin where the run that holds the next one begins.
    One item of the next run is read for each that is yielded, so reading never comes in bursts.
    """
    if size == 1:
        yield from ((item, item) for item in items)
        return
    number, skip = divmod(taken, size)
    window = list(islice(items, size))
    while window:
        first = window[0]
        random.Random(derive_seed(seed, number)).shuffle(window)
        coming: list[T] = []
        while window:
            item = window.pop()
            coming.extend(islice(items, 1))
            if skip:
                skip -= 1
            else:
                yield first, item
        window, number = coming, number + 1
