"""Storage requests on threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

REQUEST_THREADS = 16

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`Executor.map` in chunks, so that a million items do not become a million futures."""
    pool, items = ThreadPoolExecutor(REQUEST_THREADS), iter(items)
    try:
        while chunk := list(islice(items, 16 * REQUEST_THREADS)):
            yield from pool.map(request, chunk)
        pool.shutdown()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
